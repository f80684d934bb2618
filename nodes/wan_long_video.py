from typing import Any

from comfy_api.latest import io

from sparsp_core import limits

from .sockets import CATEGORY


class SparSPWanLongVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPWanLongVideo",
            display_name="SparSP Wan Long Video",
            category=CATEGORY,
            description="Wan's conditioning and empty latent for any number of seconds, from text or from images.",
            inputs=[
                io.Conditioning.Input("positive", tooltip="The prompt, or a timeline of prompts."),
                io.Conditioning.Input("negative", tooltip="The negative prompt."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
                io.Int.Input("width", default=832, min=16, max=limits.SIDE_PIXELS, step=16, tooltip="In pixels."),
                io.Int.Input("height", default=480, min=16, max=limits.SIDE_PIXELS, step=16, tooltip="In pixels."),
                io.Float.Input(
                    "seconds",
                    default=5,
                    min=0.01,
                    max=100000,
                    step=0.5,
                    round=0.01,
                    tooltip="Rounded up to a whole number of latents.",
                ),
                io.Float.Input(
                    "fps",
                    default=16,
                    min=1,
                    max=240,
                    step=1,
                    round=0.001,
                    tooltip="16 for most Wan models, 24 for the 5B. The sampler takes it from the latent.",
                ),
                io.Int.Input("batch_size", default=1, min=1, max=limits.BATCH, tooltip="How many videos to make."),
                io.Image.Input("start_image", optional=True, tooltip="The first frame, or the first few."),
                io.Image.Input("end_image", optional=True, tooltip="The last frame."),
                io.ClipVisionOutput.Input("clip_vision_output", optional=True, tooltip="For Wan 2.1 image to video."),
            ],
            outputs=[
                io.Conditioning.Output(display_name="positive"),
                io.Conditioning.Output(display_name="negative"),
                io.Latent.Output(),
            ],
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        from sparsp_core.models.wan.inputs import long_video_inputs

        return io.NodeOutput(*long_video_inputs(**inputs))
