"""Quantises tensors to eight bits, for a link that is slower than the cards.

A group is one channel of a few neighbouring tokens, and is scaled by its own largest value. Keys and hidden states
have channels that are many times larger than the rest, which would spoil a group that ran across channels.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsp_core.planner.work import INT8_GROUP

Shapes = list[list[int] | None]  # the shape of each run of packed tensors, or None for one that travels as it is


def _worth_packing(tensor: Tensor) -> bool:
    enough = tensor.numel() > 0 and math.prod(tensor.shape[:-1]) >= 2 * INT8_GROUP
    return enough and tensor.is_floating_point() and tensor.itemsize > 1


def _pack(alike: Sequence[Tensor]) -> list[Tensor]:
    *leading, width = shape = alike[0].shape
    count = math.prod(leading)
    rows = alike[0].new_empty((len(alike), count + -count % INT8_GROUP, width))
    for own, tensor in zip(rows, alike, strict=True):
        own[:count].view(shape).copy_(tensor)
    if count % INT8_GROUP:
        rows[:, count:].zero_()
    groups = rows.view(-1, INT8_GROUP, width)
    # A peak is one of the values, so their own dtype holds it exactly, and nothing is rounded up to infinity.
    peaks = torch.linalg.vector_norm(groups, math.inf, 1, keepdim=True)
    # A group of zeros gets any levels at all, which its peak turns into zeros again.
    levels = torch.div(groups, peaks.float() / 127, out=groups.new_empty(groups.shape, dtype=torch.float16))
    return [levels.round_().to(torch.int8), peaks]


def _unpack(levels: Tensor, peaks: Tensor, shape: list[int]) -> Sequence[Tensor]:
    groups = torch.mul(levels, peaks.float() / 127, out=peaks.new_empty(levels.shape))
    return groups.view(shape[0], -1, shape[-1])[:, : math.prod(shape[1:-1])].view(shape).unbind()


def pack(tensors: Sequence[Tensor]) -> tuple[Shapes, list[Tensor]]:
    """Quantises tensors of [..., tokens, channels] for sending. Indices, masks and the smallest ones stay exact.

    Neighbours that are alike, such as K and V, share their launches.
    """
    shapes: Shapes = []
    parts: list[Tensor] = []
    for _, run in itertools.groupby(tensors, lambda tensor: (tensor.shape, tensor.dtype, tensor.device)):
        alike = list(run)
        packed = _worth_packing(alike[0])
        shapes += [[len(alike), *alike[0].shape]] if packed else [None] * len(alike)
        parts += _pack(alike) if packed else alike
    return shapes, parts


def unpack(shapes: Shapes, parts: Sequence[Tensor]) -> list[Tensor]:
    rest = iter(parts)
    return [x for shape in shapes for x in (_unpack(next(rest), next(rest), shape) if shape else [next(rest)])]
