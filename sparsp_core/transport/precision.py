"""Tensors in eight bits, for a link that is slower than the cards.

A group is one channel of a few neighbouring tokens, and is scaled by its own largest value. Keys and hidden states
have channels that are many times larger than the rest, which would spoil a group that ran across channels.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsp_core.plan.work import INT8_GROUP

Shapes = list[list[int] | None]  # of each tensor that was packed, and None for one that travels as it is


def _steps(peaks: Tensor) -> Tensor:
    return peaks.float().div(127).clamp_(min=torch.finfo(torch.float32).tiny)


def _worth_packing(tensor: Tensor) -> bool:
    enough = tensor.numel() > 0 and math.prod(tensor.shape[:-1]) >= 2 * INT8_GROUP
    return enough and tensor.is_floating_point() and tensor.itemsize > 1


def _pack(tensor: Tensor) -> list[Tensor]:
    rows = tensor.flatten(0, -2)
    if missing := -len(rows) % INT8_GROUP:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, missing))
    groups = rows.unflatten(0, (-1, INT8_GROUP))
    # A peak is one of the values, so their own dtype holds it exactly, and nothing is rounded up to infinity.
    peaks = torch.linalg.vector_norm(groups, math.inf, 1, keepdim=True)
    levels = torch.div(groups, _steps(peaks), out=groups.new_empty(groups.shape, dtype=torch.float16))
    return [levels.round_().to(torch.int8), peaks]


def _unpack(levels: Tensor, peaks: Tensor, shape: list[int]) -> Tensor:
    groups = torch.mul(levels, _steps(peaks), out=peaks.new_empty(levels.shape))
    return groups.flatten(0, 1)[: math.prod(shape[:-1])].view(shape)


def pack(tensors: Sequence[Tensor]) -> tuple[Shapes, list[Tensor]]:
    """Tensors of [..., tokens, channels] as the parts to send. Indices, masks and the smallest ones stay exact."""
    shapes = [list(tensor.shape) if _worth_packing(tensor) else None for tensor in tensors]
    return shapes, [part for x, shape in zip(tensors, shapes, strict=True) for part in (_pack(x) if shape else [x])]


def unpack(shapes: Shapes, parts: Sequence[Tensor]) -> list[Tensor]:
    rest = iter(parts)
    return [_unpack(next(rest), next(rest), shape) if shape else next(rest) for shape in shapes]
