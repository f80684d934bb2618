from typing import Any

from comfy_api.latest import io

from sparsp_core import comfy_compat

from .sockets import CATEGORY, Shots


class SparSPShot(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        usual = "Unconnected: the sampler's."
        return io.Schema(
            node_id="SparSPShot",
            display_name="SparSP Shot",
            category=CATEGORY,
            description="One more shot of a film, with its own prompt, pictures, length and seed.",
            inputs=[
                io.Conditioning.Input("positive", tooltip="The shot's prompt, with any start image or references."),
                io.Latent.Input("latent", tooltip="An empty video latent of the shot's length, in the film's size."),
                io.Combo.Input(
                    "join",
                    ["cut", "continue"],
                    default="cut",
                    tooltip="cut begins afresh. continue goes on from the last frame of the shot before.",
                ),
                io.Int.Input(
                    "seed", default=0, min=0, max=2**64 - 1, control_after_generate=True, tooltip="This shot's own."
                ),
                io.Conditioning.Input("negative", optional=True, tooltip=f"{usual} It gets this shot's pictures."),
                io.Model.Input("model", optional=True, tooltip=f"The same model with other LoRAs. {usual}"),
                io.Model.Input("low_noise_model", optional=True, tooltip=f"Wan 2.2's second expert. {usual}"),
                Shots.Input("previous", optional=True, tooltip="The shots before this one, after the sampler's own."),
            ],
            outputs=[Shots.Output(display_name="shots", tooltip="For the next shot's previous, or for the sampler.")],
        )

    @classmethod
    def execute(cls, previous: Any = None, **inputs: Any) -> io.NodeOutput:
        comfy_compat.require()
        from sparsp_core.sampling.shots import ShotSettings, appended

        return io.NodeOutput(appended(previous, ShotSettings(**inputs)))
