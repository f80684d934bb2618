"""ComfyUI's Block Sparse Attention on MiniMax H3, split by heads.

That node hands each layer an `attention` function, which projects the tokens itself and calls its own kernel.
Here the tokens are projected where they are, and exchanged by heads. The node's own function then gets the whole
sequence, and an attention module that has only those heads and whose projections pick what is already projected.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sparsp_core.models.adapter import Args, Attend

Block = Callable[[Args], Args]
ByHeads = Callable[[list[Tensor], Attend], Tensor]  # runs attention on whole sequences, for some heads at a time


def recognises(patch: Any) -> bool:
    return getattr(patch, "__qualname__", "") == "make_h3_block_patch.<locals>.block_patch"


class SplitLayer:
    """One layer's patch. What the node remembers from step to step goes into `kept`, not into its own object."""

    def __init__(self, patch: Any, kept: dict[str, Any], window: int = 0) -> None:
        found = inspect.getclosurevars(patch).nonlocals
        self._patch, self._block, self._settings = patch, found["block"], found["patch"]
        self._kept, self._window = kept, window

    @contextlib.contextmanager
    def remembering(self) -> Iterator[None]:
        settings, blank = self._settings, object.__new__(type(self._settings))
        blank.reset()
        own = {name: vars(settings)[name] for name in vars(blank)}
        vars(settings).update(vars(blank) | self._kept)
        try:
            yield
        finally:
            self._kept |= {name: vars(settings)[name] for name in own}
            vars(settings).update(own)

    def attention_for(self, args: Args, rope_freqs: Tensor) -> Any:
        """The function that the node would give a layer with the whole sequence, or None where it stays dense."""
        whole = args | {"img": args["img"][:1].expand(rope_freqs.shape[1], -1), "rope_freqs": rope_freqs}
        with self.remembering():
            given = self._patch(whole, {"original_block": lambda given: given})
        if given.keys() - {"attention"} != whole.keys() or any(given[name] is not whole[name] for name in whole):
            raise RuntimeError("Block Sparse Attention changes more of a layer than its attention.")
        return given.get("attention")

    def _on_heads(self, attention: Any, parts: tuple[Tensor, ...], rope_freqs: Tensor, options: Args) -> Tensor:
        real, heads = self._block.attn, parts[0].shape[1]
        width = 3 * heads * real.head_dim
        vars(self._block)["attn"] = SimpleNamespace(
            **{name: getattr(real, name) for name in ("head_dim", "q_norm", "k_norm")},
            heads=heads,
            qkv_proj=lambda rows: rows[:, :width].contiguous(),
            to_gate_compress=(lambda rows: rows[:, width:]) if len(parts) > 3 else None,
            out_proj=lambda out: out,
        )
        try:
            projected = torch.stack([part[0].transpose(0, 1) for part in parts], 1).flatten(1)
            with self.remembering():
                out = attention(projected, rope_freqs=rope_freqs, transformer_options=options)
        finally:
            del vars(self._block)["attn"]
        return out.unflatten(1, (heads, -1)).transpose(0, 1)[None]

    def split(self, attention: Any, whole_freqs: Tensor, by_heads: ByHeads) -> Callable[..., Tensor]:
        """The same function for a part of the tokens."""

        def of_part(h: Tensor, rope_freqs: Tensor, transformer_options: Args) -> Tensor:
            module, groups = self._block.attn, itertools.count()
            gate = self._settings.vsa and getattr(module, "to_gate_compress", None)
            projected = [*module.qkv_proj(h).chunk(3, 1), *([gate(h)] if gate else [])]

            def attend(*parts: Tensor) -> Tensor:
                # The node keeps statistics of each head for each prompt, so each group and window counts as a prompt.
                uuids = (*transformer_options.get("uuids", ()), self._window, next(groups))
                return self._on_heads(attention, parts, whole_freqs, transformer_options | {"uuids": uuids})

            out = by_heads([x.unflatten(1, (module.heads, -1)).transpose(0, 1)[None] for x in projected], attend)
            return module.out_proj(out[0].transpose(0, 1).flatten(1))

        return of_part
