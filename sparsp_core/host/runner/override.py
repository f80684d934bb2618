"""ComfyUI's attention override, which sends a layer's self-attention through this rank's exchange."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsp_core.host.families.base import Forward, Layer
from sparsp_core.parallel.rank import Rank


class Watch:
    """Knows which kind of attention module is running, since the override itself is not told."""

    def __init__(self) -> None:
        self.inside: str | None = None
        self.overridden = False  # whether the override has been seen to work

    def follow(self, network: Any, layer: Layer) -> None:
        for kind, names in (("self", layer.self_attention), ("from_shared", layer.from_shared)):
            for module in map(network.get_submodule, names):
                module.register_forward_pre_hook(functools.partial(self._mark, kind))
                module.register_forward_hook(functools.partial(self._mark, None))

    def _mark(self, kind: str | None, *_: Any) -> None:
        self.inside = kind


@dataclass(frozen=True)
class Override:
    """`layer` gives the index of the layer that is running."""

    watch: Watch
    rank: Rank
    forward: Forward
    layer: Callable[[], int]

    def __call__(self, stock: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *args: Any, **kw: Any) -> Tensor:
        if self.watch.inside is None:
            return stock(q, k, v, *args, **kw)
        self.watch.overridden = True
        heads, mask, split = args[0] if args else kw.pop("heads"), kw.pop("mask", None), kw.pop("skip_reshape", False)
        stay_split = kw.pop("skip_output_reshape", False)
        qkv = [x[0] if split else x[0].unflatten(1, (heads, -1)).transpose(0, 1) for x in (q, k, v)]

        def dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
            mask = None if bias is None else bias[None, None]
            return stock(
                q[None], k[None], v[None], len(q), mask=mask, skip_reshape=True, skip_output_reshape=True, **kw
            )[0]

        if self.watch.inside == "from_shared":
            out = self.rank.attend_from_shared(qkv, dense)
        else:
            before = self.forward.before
            if mask is not None:  # one value for each key, and zero on the video
                mask = torch.cat([mask.flatten()[:before], mask.flatten()[before + self.rank.carried :]])
            out = self.rank.attend(qkv, self.layer(), dense, before, mask, self.forward.guide_bias)
        return out[None] if stay_split else out.transpose(0, 1).flatten(1)[None]
