"""What the host asks of a worker that runs ComfyUI's modules."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparsp_core.attention.tiles import Grid
from sparsp_core.parallel.job import Patching, Problem
from sparsp_core.pool.protocol import Request
from sparsp_core.transport.master import Contents
from sparsp_core.transport.mirror import Mirrored
from sparsp_core.transport.values import record


@dataclass(frozen=True, kw_only=True)
class Hold(Request[None]):
    """Map a model's master copy, and build the network for these layers. With none, only let go of earlier ones."""

    model: str
    blueprint: dict[str, Any]
    dynamic: bool
    contents: Contents | Mirrored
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
class LackingFormats(Request[list[str]]):
    """The quantised formats for which ComfyUI's card has a matmul, and this worker's has none."""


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


@dataclass(frozen=True, kw_only=True)
class Carry(Request[None]):
    """An edition of a model's patches, kept until the run ends. Edition 0 begins a new series.

    `tensors` are those that no earlier edition had, each with whether it belongs on the card.
    """

    on_cpu: ClassVar[bool] = True
    model: str
    edition: int
    data: Tensor
    tensors: dict[int, tuple[Tensor, bool]]


@dataclass(frozen=True, kw_only=True)
class TimeOverride(Request[float]):
    """How many times as fast attention is with this override. Until the run ends, patterns are timed against it."""

    on_cpu: ClassVar[bool] = True
    name: str
    data: Tensor
    tensors: dict[int, tuple[Tensor, bool]]
    grid: Grid
    heads: int
    width: int
    dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class TryPatches(Request[tuple[list[Problem], set[str]]]):
    """Try these `layers` on the inputs of a whole batch, and of some of its rows `alone`.

    With `split`, also try them on a part of the tokens, and with `outside` the rest of the forward. With `sparse`, an
    override must be dense. The traces that are `proven` at the real size come back with the new ones.
    """

    model: str
    patching: Patching
    grid: Grid
    joint: dict[str, Any]
    layers: list[int]
    alone: dict[int, dict[str, Any]] = field(default_factory=dict)
    split: bool = True
    outside: bool = False
    sparse: bool = False
    proven: set[str] = field(default_factory=set)


@record
@dataclass(frozen=True, kw_only=True)
class Split:
    """`workers[n]` has the rows, or the decoder's layers, from cuts[n] to cuts[n + 1]."""

    workers: tuple[int, ...]
    cuts: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class LoadDecoder(Request[None]):
    """Map a VAE's weights. With no `contents`, only let go of the earlier ones."""

    blueprint: dict[str, Any]
    contents: Contents | Mirrored | None


@dataclass(frozen=True)
class TryDecoder(Request[str]):
    """What goes wrong, if anything, when so small a video is decoded in parts and compared with its whole decode."""

    split: Split
    shape: tuple[int, ...]


@dataclass(frozen=True)
class TimeDecoder(Request[tuple[float, float]]):
    """Seconds for a worker's part of a latent of this shape: together with the others, and undisturbed by them."""

    split: Split
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Decode(Request[Tensor | None]):
    """A worker's band of the next frames, as [batch, frames, height, width, channels], or None if it has none yet.

    They are flagged bytes, unless `raw`. Only the frames from `keep[0]` to `keep[1]` come back. A decoder that adds
    noise begins with `random_state`.
    """

    on_cpu: ClassVar[bool] = True
    split: Split
    latents: Tensor
    last: bool
    raw: bool
    random_state: Tensor
    keep: tuple[int, int] | None = None
    lags: dict[int, int] | None = None

    def lag(self, worker: int) -> int:
        return self.lags[worker] if self.lags else 0
