"""A message between processes: JSON and raw tensors, never pickle."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

MAX_HEADER_BYTES = 64 << 20
MAX_TENSOR_BYTES = 64 << 30
DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class ProtocolError(RuntimeError):
    """Bytes arrived that no process of ours would send."""


@dataclass(frozen=True)
class Message:
    """A received message. If there was no memory for its tensors, it has an `error` in their place."""

    sender: int
    tag: str
    body: dict[str, Any] = field(default_factory=dict)
    tensors: Sequence[torch.Tensor] = ()
    error: Exception | None = None


@dataclass(frozen=True)
class Header:
    """What precedes a message's tensors: its tag, its body, and their dtypes and shapes."""

    tag: str
    body: dict[str, Any]
    specs: list[tuple[torch.dtype, tuple[int, ...]]]
    on_cpu: bool = False  # keeps the tensors off the reader's card
    direct: bool = False  # the tensors follow outside the ring

    def encode(self) -> bytes:
        specs = [(str(dtype), shape) for dtype, shape in self.specs]
        return json.dumps([self.tag, self.body, specs, self.on_cpu, self.direct]).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Header":
        try:
            tag, body, named, on_cpu, direct = json.loads(data)
            specs = [(DTYPES[name], tuple(shape)) for name, shape in named]
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ProtocolError(f"unreadable header: {error!r}") from error
        if not isinstance(tag, str) or not isinstance(body, dict):
            raise ProtocolError("a header needs a tag and a body")
        for dtype, shape in specs:
            if any(type(n) is not int or n < 0 for n in shape) or math.prod(shape) * dtype.itemsize > MAX_TENSOR_BYTES:
                raise ProtocolError(f"impossible tensor shape {shape}")
        return cls(tag, body, specs, bool(on_cpu), bool(direct))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's bytes, as a view if it is contiguous."""
    flat = tensor.data.contiguous().view(-1)  # detach fails on a weight that ComfyUI moved outside inference mode
    # A tensor of one element or none counts as contiguous whatever its stride, but cannot be viewed so.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
