from typing import Any

from comfy_api.latest import io

from sparsp_core.attention.patterns import PATTERNS
from sparsp_core.attention.settings import AttentionSettings

from .sockets import CATEGORY, Attention

_DEFAULT = "-1 takes the published value."


def _number(name: str, highest: float, tooltip: str) -> Any:
    return io.Float.Input(name, default=-1, min=-1, max=highest, step=0.01, tooltip=f"{tooltip} {_DEFAULT}")


class SparSPAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPAttention",
            display_name="SparSP Attention",
            category=CATEGORY,
            description="Sparse attention: faster on large clips, and it changes the result.",
            inputs=[
                io.Combo.Input(
                    "pattern",
                    list(PATTERNS),
                    default="radial",
                    tooltip="radial is a fixed mask. sparge and sol choose for each head as they go. dense is exact. "
                    "sol can use ComfyUI's own kernel, and the others need Triton to be fast. A pattern that would be "
                    "slower on your cards is replaced by dense, with a note.",
                ),
                _number("dense_steps", 1, "The share of steps at the start that stay dense, rounded up."),
                io.Int.Input(
                    "dense_layers",
                    default=-1,
                    min=-1,
                    max=1000,
                    tooltip=f"How many of the first layers stay dense. {_DEFAULT}",
                ),
                _number("radial_decay", 1, "For radial: lower is sparser."),
                _number("sparge_keep", 1, "For sparge: the share of key tiles kept."),
                _number("sol_tau", 10, "For sol: higher is sparser."),
            ],
            outputs=[Attention.Output(tooltip="For a SparSP sampler or SparSP Model.")],
        )

    @classmethod
    def execute(cls, **widgets: Any) -> io.NodeOutput:
        return io.NodeOutput(AttentionSettings(**widgets))
