from typing import Any

from comfy_api.latest import io

from sparsp_core import comfy_compat

from .sockets import CATEGORY, seconds_input


class SparSPRedo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPRedo",
            display_name="SparSP Redo",
            category=CATEGORY,
            description="Marks a range of a finished video to be made again. A SparSP sampler samples only that.",
            inputs=[
                io.Latent.Input("samples", tooltip="From SparSP Load Take, or from a sampler."),
                seconds_input("start_seconds", 0, "Where the range begins. It is rounded outwards to whole latents."),
                seconds_input("end_seconds", 4, "Where it ends."),
            ],
            outputs=[io.Latent.Output(tooltip="For a sampler's latent_image. Its mask keeps all but the range.")],
        )

    @classmethod
    def execute(cls, samples: Any, start_seconds: float, end_seconds: float) -> io.NodeOutput:
        comfy_compat.require()
        from sparsp_core.sampling.edit_list import redo

        return io.NodeOutput(redo(samples, start_seconds, end_seconds))
