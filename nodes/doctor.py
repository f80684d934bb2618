from typing import Any

from comfy_api.latest import io

from .sockets import CATEGORY, pool_input


class SparSPDoctor(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPDoctor",
            display_name="SparSP Doctor",
            category=CATEGORY,
            description="Checks this machine's devices, links and kernels, and a toy run on them, in about a minute.",
            inputs=[pool_input()],
            outputs=[io.String.Output(display_name="report", tooltip="Text to paste into a bug report.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> float:
        return float("nan")  # never equal to itself, so the check always runs

    @classmethod
    def execute(cls, pool: Any = None) -> io.NodeOutput:
        from sparsp_core.diagnostics.doctor import examine_with_progress

        report = examine_with_progress(pool)
        return io.NodeOutput(report, ui={"text": [report]})
