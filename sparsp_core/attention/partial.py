"""Attention over some of the keys, and how such parts add up."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_BIAS_ALIGNMENT = 16  # CUDA's memory-efficient kernel wants each row of a bias to start on such a multiple


class Partial(NamedTuple):
    """`out` is [..., queries, width]. `lse` is each query's log-sum-exp in fp32, -inf where it saw no key."""

    out: Tensor
    lse: Tensor

    @classmethod
    def nothing(cls, q: Tensor) -> "Partial":
        return cls(q.new_zeros(q.shape), q.new_full(q.shape[:-1], -torch.inf, dtype=torch.float32))

    @classmethod
    def of_operator(cls, result: Sequence[Tensor]) -> "Partial":
        """From one of the operators behind SDPA, for a batch of one. Some pad the log-sum-exp or give it an axis."""
        out, lse = result[0][0], result[1][0]
        return cls(out, lse.flatten(1)[:, : out.shape[1]].float())


class Shared(NamedTuple):
    """Keys and values of text, audio and reference tokens. Every rank has them all, and every query sees them."""

    k: Tensor
    v: Tensor
    bias: Tensor | None = None


def merge(parts: Sequence[Partial]) -> Partial:
    """Attention over all the parts' keys together."""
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
