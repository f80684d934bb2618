"""Checksums that show a tensor was changed in place. They are made on its own device, and depend on the order."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsp_core.transport.message import as_bytes

_WORDS = 1 << 20  # that are summed at a time
_SAMPLES, _SAMPLE_BYTES = 16, 4096


@functools.cache
def _factors(device: torch.device) -> Tensor:
    return torch.randint(1 << 62, (_WORDS,), generator=torch.Generator().manual_seed(0)).to(device)


def _checksum(tensor: Tensor, scratch: Tensor) -> Tensor:
    data, factors = as_bytes(tensor), _factors(tensor.device)
    words = data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)
    sums = (scratch[: len(piece)].copy_(piece).mul_(factors[: len(piece)]).sum() for piece in words.split(_WORDS))
    return functools.reduce(lambda total, part: 3 * total + part, sums)  # it wraps around


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Returns each tensor's checksum, with one wait for each device.

    All products share one buffer: glibc cannot reuse those freed between the sums, and would grow by a whole model.
    """
    found: dict[int, int] = {}
    for device in {tensor.device for tensor in tensors}:
        scratch = torch.empty_like(_factors(device))
        sums = {index: _checksum(tensor, scratch) for index, tensor in enumerate(tensors) if tensor.device == device}
        found |= zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)
    return [found[index] for index in range(len(tensors))]


def sample(tensor: Tensor) -> Tensor:
    """Returns evenly spaced pieces of a large tensor's bytes, since reading it all could page in a whole model."""
    data = as_bytes(tensor)
    step = (len(data) - _SAMPLE_BYTES) // (_SAMPLES - 1)
    return data.unfold(0, _SAMPLE_BYTES, step).flatten() if step > _SAMPLE_BYTES else data
