"""MiniMax H3. Attention is joint, with no batch axis: [text, references, audio, video]."""

from typing import Any

from torch import Tensor

from sparsp_core.host.families.base import Args, Family, Forward, Layer


class MiniMaxForward(Forward):
    def enter(self, args: Args) -> list[Tensor]:
        rank, x = self.rank, args["img"]
        self.before = len(x) - rank.grid.tokens
        *shared, (start, _, row) = args["mod_segments"]
        if isinstance(row, Tensor):  # a timestep for each token
            row = rank.cut(row, 0)
        self.own = {
            "rope_freqs": rank.cut(args["rope_freqs"], 1, self.before),
            "mod_segments": [*shared, (start, start + rank.carried, row)],
        }
        return [rank.cut(x, 0, self.before)]

    def leave(self, hidden: list[Tensor]) -> Any:
        return self.rank.gather(hidden[0], 0, self.before)


class MiniMax(Family):
    classes = ("MiniMaxH3",)
    forward = MiniMaxForward
    prompt_side = r"adaln_proj"
    weighted_calls = ("preprocess_text_embeds",)

    def layers(self, network: Any) -> list[Layer]:
        count = len(network.blocks)
        return [Layer(("double_block", i), (f"blocks.{i}",), (f"blocks.{i}.attn",)) for i in range(count)]

    def attention_shape(self, network: Any) -> tuple[int, int]:
        return network.blocks[0].attn.heads, network.blocks[0].attn.head_dim

    def sendable(self, inputs: Args) -> Args:
        payload = inputs.get("minimax_payload") or {}  # the model builds its layout again when it has none
        return {**inputs, "minimax_payload": {name: value for name, value in payload.items() if name != "layout"}}
