from typing import Any

from comfy_api.latest import io

from sparsp_core import comfy_compat

from .sockets import CATEGORY, pool_input


class SparSPAuto(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPAuto",
            display_name="SparSP Switch",
            category=CATEGORY,
            description="What the switch beside Run adds to a prompt. In a workflow, use SparSP Model instead.",
            inputs=[
                io.Model.Input("model", optional=True, tooltip="A sampler's or a guider's."),
                io.Vae.Input("vae", optional=True, tooltip="A decoder's."),
                pool_input(),
            ],
            outputs=[
                io.Model.Output(tooltip="It samples videos on the pool, and pictures as before."),
                io.Vae.Output(tooltip="It decodes videos on the pool, and pictures as before."),
            ],
            is_deprecated=True,  # which keeps it out of the search
        )

    @classmethod
    def execute(cls, model: Any = None, vae: Any = None, pool: Any = None) -> io.NodeOutput:
        comfy_compat.require()
        from sparsp_core.engine.decoding.whole import vae_on_pool
        from sparsp_core.sampling.pooled.wrappers import videos_on_pool

        return io.NodeOutput(videos_on_pool(model, pool), vae_on_pool(vae, pool))
