from typing import Any

from comfy_api.latest import io

from sparsp_core import comfy_compat

from .sockets import CATEGORY, attention_input, pool_input


class SparSPModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPModel",
            display_name="SparSP Model",
            category=CATEGORY,
            description="Makes any stock sampler run this model on all your GPUs.",
            inputs=[
                io.Model.Input("model", tooltip="From a stock loader. LoRAs may come before or after."),
                pool_input(),
                attention_input(),
            ],
            outputs=[io.Model.Output(tooltip="For any stock sampler or guider.")],
        )

    @classmethod
    def execute(cls, model: Any, pool: Any = None, attention: Any = None) -> io.NodeOutput:
        comfy_compat.require()
        from sparsp_core.sampling.pooled.wrappers import on_pool

        return io.NodeOutput(on_pool(model, pool, attention))
