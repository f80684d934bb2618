"""ComfyUI's attention override, which sends a layer's self-attention through this rank's exchange."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsp_core.host.families.base import Forward, Layer
from sparsp_core.parallel.rank import Rank

# What follows q, k and v in the signature of every attention function of ComfyUI.
_BY_POSITION = ("heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")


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

    def _shared_bias(self, mask: Tensor | None, k: Tensor, before: int) -> Tensor | None:
        """A mask has one value for each key, and none of the models that are served masks the video's."""
        if mask is None:
            return None
        if not mask.numel() == mask.shape[-1] == k.shape[1]:
            raise RuntimeError(
                f"Attention was given a mask of shape {tuple(mask.shape)} for {k.shape[1]} keys, and SparSP can only "
                "split a mask with one value for each key. Remove the node that adds the mask, or run without SparSP."
            )
        bias = torch.cat([mask.flatten()[:before], mask.flatten()[before + self.rank.carried :]])
        if bias.dtype == torch.bool:
            return k.new_zeros(len(bias)).masked_fill_(~bias, torch.finfo(k.dtype).min / 2)
        return bias

    def __call__(self, stock: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *args: Any, **kw: Any) -> Tensor:
        if self.watch.inside is None:
            return stock(q, k, v, *args, **kw)
        self.watch.overridden = True
        kw |= zip(_BY_POSITION, args, strict=False)
        heads, mask, split = kw.pop("heads"), kw.pop("mask", None), kw.pop("skip_reshape", False)
        stay_split, scale = kw.pop("skip_output_reshape", False), kw.pop("scale", None)
        qkv = [x[0] if split else x[0].unflatten(1, (heads, -1)).transpose(0, 1) for x in (q, k, v)]
        if scale is not None and not math.isclose(factor := scale * qkv[0].shape[2] ** 0.5, 1):
            qkv[0] = qkv[0] * factor  # so that every kernel and every pattern can assume the usual scale

        def dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
            mask = None if bias is None else bias[None, None]
            return stock(
                q[None], k[None], v[None], len(q), mask=mask, skip_reshape=True, skip_output_reshape=True, **kw
            )[0]

        if self.watch.inside == "from_shared":
            out = self.rank.attend_from_shared(qkv, dense, self._shared_bias(mask, qkv[1], 0))
        else:
            before = self.forward.before
            bias = self._shared_bias(mask, qkv[1], before)
            out = self.rank.attend(qkv, self.layer(), dense, before, bias, self.forward.guide_bias)
        return out[None] if stay_split else out.transpose(0, 1).flatten(1)[None]
