"""What the host asks of a worker that runs ComfyUI's modules."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparsp_core.pool.protocol import Request
from sparsp_core.transport.master import Contents


@dataclass(frozen=True, kw_only=True)
class Hold(Request[None]):
    """Map a model's master copy, and build the network for these layers. With none, only let go of earlier ones."""

    model: str
    blueprint: dict[str, Any]
    dynamic: bool
    contents: Contents
    layers: tuple[int, int] | None


@dataclass(frozen=True, kw_only=True)
class Merge(Request[None]):
    """Begin to merge `patches` into these parts of a model that is held. The answer does not wait for that."""

    model: str
    patches: Contents
    parts: list[int]
    dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class Arrange(Request[None]):
    """A run will use these `models`, and leaves `room` for weights on the card."""

    models: list[str]
    room: int
    pin_budget: int


@dataclass(frozen=True)
class Vacate(Request[None]):
    """Leave the device to ComfyUI."""


@dataclass(frozen=True)
class KeepOnly(Request[None]):
    models: list[str]


@dataclass(frozen=True)
class CallMethod(Request[Tensor]):
    """A method of the network, other than its forward, that needs its weights."""

    model: str
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class LoadDecoder(Request[None]):
    """With no `weights`, drop the decoder."""

    on_cpu: ClassVar[bool] = True
    weights: dict[str, Tensor] | None
    dtype: torch.dtype


@dataclass(frozen=True)
class TimeDecoder(Request[float]):
    """Seconds for one latent of this size."""

    channels: int
    cells: tuple[int, ...]


@dataclass(frozen=True)
class Decode(Request[Tensor | None]):
    """The next frames, as bytes, or None if the latents had to wait for more."""

    latents: Tensor
    last: bool
