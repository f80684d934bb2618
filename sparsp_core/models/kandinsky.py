"""The adapter for Kandinsky 5, whose text has layers of its own before the video's."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from sparsp_core.models.adapter import Args, Forward, Layer, ModelAdapter


def _by_position(_: Any, args: tuple[Any, ...], kwargs: Args) -> tuple[tuple[Any, ...], Args]:
    """Passes `x` and `context` by position, since the model's hook uses names that the layer does not have."""
    given = [kwargs.pop(name) for name in ("x", "context") if name in kwargs]
    return (*args, *given), kwargs


class KandinskyForward(Forward):
    state = "x"

    def enter(self, args: Args) -> list[Tensor]:
        self.own["freqs"] = self.rank.cut(args["freqs"], 1)
        return [self.rank.cut(args["x"], 1)]

    def layer(self, index: int, hidden: list[Tensor], args: Args, block: Callable[[Args], Args]) -> list[Tensor]:
        out: Any = block({**args, **self.own, "x": hidden[0]})
        return [out if isinstance(out, Tensor) else out["x"]]  # the model's own layer gives a bare tensor


class Kandinsky(ModelAdapter):
    classes = ("Kandinsky5",)
    forward = KandinskyForward
    prompt_side = r"cross_attention\.to_(key|value)|modulation"

    def layers(self, network: Any) -> list[Layer]:
        names = [f"visual_transformer_blocks.{i}" for i in range(len(network.visual_transformer_blocks))]
        return [Layer(("double_block", i), (name,), (f"{name}.self_attention",)) for i, name in enumerate(names)]

    def attention_shape(self, network: Any) -> tuple[int, int]:
        attention = network.visual_transformer_blocks[0].self_attention
        return attention.num_heads, attention.head_dim

    def adopt(self, network: Any, modules: Mapping[str, Any]) -> None:
        for block in network.visual_transformer_blocks:
            block.register_forward_pre_hook(_by_position, with_kwargs=True)
