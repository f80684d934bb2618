from typing import Any

from comfy_api.latest import io

from .sockets import CATEGORY, seconds_input


class SparSPKeyframe(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPKeyframe",
            display_name="SparSP Keyframe",
            category=CATEGORY,
            description="A picture that a Wan video passes through at a given second.",
            inputs=[
                io.Conditioning.Input("positive", tooltip="From SparSP Wan Long Video, or from another keyframe."),
                io.Conditioning.Input("negative", tooltip="From the same node."),
                io.Latent.Input("latent", tooltip="From the same node."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
                io.Image.Input("image", tooltip="It is cropped and scaled to the video's size."),
                seconds_input("seconds", 5, "When the video shows it."),
            ],
            outputs=[
                io.Conditioning.Output(display_name="positive"),
                io.Conditioning.Output(display_name="negative"),
                io.Latent.Output(),
            ],
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        from sparsp_core.models.wan.inputs import keyframe

        return io.NodeOutput(*keyframe(**inputs))
