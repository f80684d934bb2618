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


def merge(parts: Sequence[Partial]) -> Tensor:
    """Attention over all the parts' keys together."""
    if len(parts) == 1:
        return parts[0].out
    weights = torch.stack([part.lse for part in parts]).softmax(0).nan_to_num(0)[..., None]
    total = parts[0].out * weights[0]
    for part, weight in zip(parts[1:], weights[1:], strict=True):
        total.addcmul_(part.out, weight)
    return total.to(parts[0].out.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Partial:
    """Dense attention on [heads, tokens, width], with an optional bias for each key.

    It calls the operators behind scaled_dot_product_attention, which does not pass on their log-sum-exp.
    """
    if not q.numel() or not k.numel():
        return Partial.nothing(q)
    if bias is not None:
        padded = torch.nn.functional.pad(bias.to(q.dtype), (0, -len(bias) % _BIAS_ALIGNMENT))
        bias = padded[: len(bias)].expand(1, len(q), q.shape[1], -1)
    q, k, v = q[None], k[None], v[None]
    if q.is_cuda:  # not the flash kernel, which Windows builds may lack
        out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)
    else:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)
    return Partial(out[0], lse[0, :, : q.shape[2]].float())
