"""What the host asks of a worker that runs ComfyUI's modules."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparsp_core.pool.protocol import Request


@dataclass(frozen=True)
class MakeRoom(Request[None]):
    room: int


@dataclass(frozen=True)
class Vacate(Request[None]):
    """Leave the device to ComfyUI."""


@dataclass(frozen=True)
class KeepOnly(Request[None]):
    models: list[str]


@dataclass(frozen=True)
class Build(Request[None]):
    model: str
    blueprint: dict[str, Any]
    layers: tuple[int, int]
    size: int


@dataclass(frozen=True)
class AddWeights(Request[None]):
    on_cpu: ClassVar[bool] = True
    model: str
    weights: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Seal(Request[None]):
    model: str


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
