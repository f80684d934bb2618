"""The requests that run a model or a VAE on the workers, and their replies."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparsp_core.attention.rank import ModelCall
from sparsp_core.attention.tiles import Grid
from sparsp_core.pool.requests import Request
from sparsp_core.transport.values import record


@record
@dataclass(frozen=True)
class Patching:
    """The back-end `flags` for a model call, and the `version` of the patch set that the workers were sent, if any.

    With `inner`, the host has run the network's forward as far as its wrappers, and the model call is the rest. If
    it is `observed`, the last layer's result comes back too.
    """

    flags: dict[str, Any]
    version: int | None = None
    inner: bool = False
    observed: bool = False


@record
@dataclass(frozen=True)
class Problem:
    """A finding of validation: what a patch, an adapter or a VAE does (`cause`), and what follows (`kind`).

    Tokens must stay "whole", branches must stay "together", or it is "unfit" for any split. One that is "sparse" cannot
    go with a pattern of ours.
    """

    kind: str
    cause: str


class StateError(Exception):
    """A patch keeps state that the pool cannot carry, or cannot be set up on a worker."""


class PatchError(Exception):
    """A model call's output cannot be trusted, because of its patches."""

    def __init__(self, version: int, problem: Problem) -> None:
        super().__init__(problem.cause)
        self.version, self.problem = version, problem


@record
@dataclass(frozen=True)
class Outcome:
    """A worker's reply to a model call. Only the last stage's first rank has the `output`, and what patches need.

    A worker that reports a `problem` with a version of the patch set has left the call, so its peers may never answer.
    """

    output: Any
    demand: Tensor | None
    problem: tuple[int, Problem] | None = None
    state: dict[str, Any] | None = None  # of the network
    last_layer: Any = None  # its result


@dataclass(frozen=True)
class RunModelCall(Request[Outcome]):
    """Runs a worker's part of one model call."""

    model_call: ModelCall
    inputs: dict[str, Any]
    patching: Patching | None = None


@dataclass(frozen=True)
class LackingFormats(Request[list[str]]):
    """Asks for the quantised formats for which ComfyUI's card has a matmul, and this worker's has none."""


@dataclass(frozen=True)
class CallMethod(Request[Any]):
    """Calls a method of the network other than its forward, or a module outside its layers, under these patches."""

    model: str
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    version: int | None = None


@dataclass(frozen=True, kw_only=True)
class SendPatches(Request[None]):
    """Sends a version of a model's patch set, which is kept until the run ends. Version 0 begins a new series.

    `tensors` are those that no earlier version had, each with whether it belongs on the card.
    """

    on_cpu: ClassVar[bool] = True
    model: str
    version: int
    data: Tensor
    tensors: dict[int, tuple[Tensor, bool]]


@record
@dataclass(frozen=True)
class StateTensor:
    """A tensor in a network's state. A large one has a `number`, and no `data` if the receiver has it or needs none."""

    number: int | None
    data: Tensor | None
    shape: torch.Size
    dtype: torch.dtype
    on_card: bool


@dataclass(frozen=True, kw_only=True)
class SendState(Request[None]):
    """Sends the `state` of the network's attributes with these `names`, for the next model call."""

    on_cpu: ClassVar[bool] = True
    model: str
    names: tuple[str, ...]
    state: dict[str, Any]
    in_use: list[int]  # the numbers of the large tensors that are still needed


@dataclass(frozen=True)
class RunsLayers(Request[bool | Problem]):
    """Asks whether the patched forward would run the layers for these inputs, or answer from its state."""

    model: str
    inputs: dict[str, Any]
    patching: Patching


@dataclass(frozen=True, kw_only=True)
class TimeOverride(Request[float]):
    """Measures the speed-up of an attention override. Until the run ends, patterns are timed against it."""

    on_cpu: ClassVar[bool] = True
    name: str
    data: Tensor
    tensors: dict[int, tuple[Tensor, bool]]
    grid: Grid
    heads: int
    width: int
    dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class Validate(Request[tuple[list[Problem], set[str]]]):
    """Validates a model's patches, or its adapter if `patching` has no version, and returns the problems.

    These `layers` are tried on the inputs of a whole batch, and of some of its rows `alone`. With `split`, they are
    also tried on a part of the tokens, and with `outside` so is the rest of the forward. With `sparse`, an override
    must be dense. The traces that are `proven` at the real size come back with the new ones.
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
class VaeSplit:
    """How workers divide a decode: `workers[n]` has the rows, or the decoder's layers, from cuts[n] to cuts[n + 1]."""

    workers: tuple[int, ...]
    cuts: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class ValidateDecoder(Request[Problem | None]):
    """Decodes a small video both divided and whole, and returns the problem, if there is one."""

    split: VaeSplit
    shape: tuple[int, ...]


@dataclass(frozen=True)
class TimeDecoder(Request[float]):
    """Time a worker's part in decoding one latent of this shape, together with the others in the split."""

    split: VaeSplit
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Decode(Request[Tensor | None]):
    """Decodes a worker's rows of the next frames, as [batch, frames, height, width, channels], or None if it has none.

    They are in the form of `to_flagged_bytes`, unless `raw`. Only the frames from `keep[0]` to `keep[1]` come back. A
    decoder that adds noise begins with `random_state`.
    """

    on_cpu: ClassVar[bool] = True
    split: VaeSplit
    latents: Tensor
    last: bool
    raw: bool
    random_state: Tensor
    keep: tuple[int, int] | None = None
    lags: dict[int, int] | None = None

    def lag(self, worker: int) -> int:
        return self.lags[worker] if self.lags else 0


@dataclass(frozen=True)
class LoadFrameModel(Request[None]):
    """Gives a worker the upscale or interpolation model for an `operation`, until the next Reset."""

    on_cpu: ClassVar[bool] = True
    operation: str
    data: Tensor


@dataclass(frozen=True)
class ProcessFrames(Request[Tensor]):
    """Upscales or interpolates a few frames."""

    on_cpu: ClassVar[bool] = True
    operation: str
    frames: Tensor
    settings: tuple[int, ...]
