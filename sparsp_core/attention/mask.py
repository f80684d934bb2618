"""Attention over some of the keys: partial results, block-sparse masks, and what a kernel must compute from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sparsp_core.attention.packing import Packing

_BIAS_ALIGNMENT = 16  # CUDA's memory-efficient kernel wants each row of a bias to start on such a multiple


class Partial(NamedTuple):
    """Attention over some of the keys, in a form that can be merged with others."""

    out: Tensor  # [..., queries, width]
    lse: Tensor  # each query's log-sum-exp in fp32, -inf where it saw no key

    @classmethod
    def nothing(cls, q: Tensor) -> "Partial":
        return cls(q.new_zeros(q.shape), q.new_full(q.shape[:-1], -torch.inf, dtype=torch.float32))

    @classmethod
    def of_operator(cls, result: Sequence[Tensor]) -> "Partial":
        """Wraps an SDPA operator's result for a batch of one. Some pad the log-sum-exp or give it an axis."""
        out, lse = result[0][0], result[1][0]
        return cls(out, lse.flatten(1)[:, : out.shape[1]].float())


class Shared(NamedTuple):
    """Keys and values of text, audio and reference tokens. Every rank has them all, and every query sees them."""

    k: Tensor
    v: Tensor
    bias: Tensor | None = None


def merge(parts: Sequence[Partial]) -> Partial:
    """Merges partial results into attention over all their keys together."""
    if len(parts) == 1:
        return parts[0]
    lses = torch.stack([part.lse for part in parts])
    weights = lses.softmax(0).nan_to_num(0)[..., None]
    total = parts[0].out * weights[0]
    for part, weight in zip(parts[1:], weights[1:], strict=True):
        total.addcmul_(part.out, weight)
    return Partial(total.to(parts[0].out.dtype), lses.logsumexp(0))


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Partial:
    """Dense attention on [heads, tokens, width], with an optional bias for each key, on any device and type.

    It calls the operators behind scaled_dot_product_attention, which does not pass on their log-sum-exp.
    """
    if not q.numel() or not k.numel():
        return Partial.nothing(q)
    if bias is not None:
        padded = torch.nn.functional.pad(bias.to(q.dtype), (0, -len(bias) % _BIAS_ALIGNMENT))
        bias = padded[: len(bias)].expand(1, len(q), q.shape[1], -1)
    q, k, v = q[None], k[None], v[None]
    if q.is_cpu:
        return Partial.of_operator(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias))
    return Partial.of_operator(torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True))


class Pooled(NamedTuple):
    """An estimate of the keys that a mask leaves out, one for each query tile, in fp32.

    `lse` [heads, tiles] is for keys less their `centre` [heads, 1, width]. Kernels see the keys as they are, so they
    add each query's score for the centre.
    """

    out: Tensor
    lse: Tensor
    centre: Tensor


@dataclass(frozen=True, eq=False)
class TileMask:
    """A block-sparse mask: `allowed` is [heads or 1, these query tiles, all the window's key tiles].

    `keys` are the tiles at hand. A kernel may keep what it derives from the mask in `derived`, so that a static mask
    pays for it once.
    """

    allowed: Tensor
    queries: Packing
    keys: Packing
    pooled: Pooled | None = None
    derived: dict[int, Tensor] = field(default_factory=dict, init=False)

    @property
    def at_hand(self) -> Tensor:
        """`allowed` for the key tiles at hand, in their order."""
        return self.allowed.index_select(2, self.keys.tiles_here)

    def complete(self, q: Tensor, exact: Partial, prior: Partial | None) -> Partial:
        """Merges attention to the allowed keys with the pooled estimate and with an earlier part."""
        parts = [exact] if prior is None else [exact, prior]
        if self.pooled is not None:
            out, lse, centre = self.pooled
            place, shift = self.queries.place_of_token, (q.float() @ centre.mT)[..., 0] * q.shape[-1] ** -0.5
            parts.append(Partial(out.to(q.dtype)[:, place], lse[:, place] + shift))
        return merge(parts)


class Kernel(Protocol):
    """Attention on [heads, tokens, width] under a mask, merged with a `prior` part over other keys."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: TileMask, prior: Partial | None = None) -> Partial: ...


def plain(q: Tensor, k: Tensor, v: Tensor, mask: TileMask, prior: Partial | None = None) -> Partial:
    """The reference that kernels are checked against: all the scores, with the masked ones removed.

    It computes in fp64, which no back-end flag of PyTorch's makes less exact.
    """
    allowed = mask.at_hand[:, mask.queries.place_of_token][:, :, mask.keys.place_of_token]
    scores = (q.double() @ k.double().mT * q.shape[-1] ** -0.5).masked_fill(~allowed, -torch.inf)
    exact = Partial((scores.softmax(-1).nan_to_num(0) @ v.double()).to(q.dtype), scores.logsumexp(-1).float())
    return mask.complete(q, exact, prior)
