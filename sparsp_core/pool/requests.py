"""How the host asks a worker for something, and the requests that every worker serves.

A request is a dataclass that names the type of its reply. `@serves` marks the worker's method for it.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

import torch

from sparsp_core.attention.autotune import Timing
from sparsp_core.attention.patterns import Pattern
from sparsp_core.attention.tiles import Grid
from sparsp_core.transport.values import record

Reply = TypeVar("Reply")
Server = TypeVar("Server")

_METHODS: dict[type, str] = {}


class Request(Generic[Reply]):
    """The base of requests: dataclasses of plain values, tensors and records. Tensors arrive on the worker's device."""

    on_cpu: ClassVar[bool] = False  # set where its tensors must stay in RAM

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        record(cls)

    def lag(self, worker: int) -> int:
        """Returns how many later requests may go ahead of this one on a worker."""
        return 0


def serves(kind: type[Request[Reply]]) -> Callable[[Callable[[Server, Any], Reply]], Callable[[Server, Any], Reply]]:
    """Marks the method that answers this kind of request. A subclass overrides it by name."""

    def mark(method: Callable[[Server, Any], Reply]) -> Callable[[Server, Any], Reply]:
        _METHODS[kind] = method.__name__
        return method

    return mark


def answer(service: object, request: Request[Reply]) -> Reply:
    return getattr(service, _METHODS[type(request)])(request)


@dataclass(frozen=True)
class Reset(Request[None]):
    """Clears the state that a run left on a worker."""


@record
@dataclass(frozen=True, kw_only=True)
class Memory:
    """A device's memory in bytes. `held` is what this worker could give back.

    `overhead` is what a model call needs besides tensors: workspaces and gaps.
    """

    free: int
    held: int
    overhead: int


@dataclass(frozen=True)
class MeasureSpeeds(Request[dict[str, Any]]):
    """Measures the device's compute and upload rates."""


@dataclass(frozen=True)
class MeasureMemory(Request[Memory]):
    """Asks how much of the device's memory is free, and how much the worker holds."""


@dataclass(frozen=True)
class ShareMemory(Request[None]):
    """Caps the bytes that a worker may hold of a card that it shares with other workers."""

    share: int


@dataclass(frozen=True, kw_only=True)
class Begin(Request[None]):
    """Starts a run on a worker, and its meter with it."""

    trace: bool = False
    link_precision: str = "exact"


@dataclass(frozen=True)
class ReadSpans(Request[list[tuple[str, str, float, float]]]):
    """Asks for the timeline of a traced run."""


@dataclass(frozen=True, kw_only=True)
class Connect(Request[None]):
    """Switches a worker to torch.distributed or, with no `store`, back to the shared-memory rings."""

    store: str | None
    workers: int


@dataclass(frozen=True)
class Cross(Request[None]):
    """Opens gloo to workers on other machines. `binds` has each worker's peers, with its own address for each."""

    binds: dict[int, dict[int, str]]
    key: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)


@dataclass(frozen=True)
class LinkPayload(Request[None]):
    """A payload for measuring the link's rate."""

    data: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class ProbeLink(Request[tuple[float, list[int]]]):
    """Tests links: all `senders` at once give each of the other `workers` a `burst` of messages of `size` bytes.

    Each worker answers with the seconds of its fastest round, and the senders whose bytes arrived wrong.
    """

    workers: list[int]
    senders: list[int]
    size: int
    burst: int
    rounds: int


@dataclass(frozen=True)
class ChooseKernel(Request[tuple[str, str]]):
    """Asks for the name of the sparse kernel for heads of this width, and what was found of every kernel."""

    dtype: torch.dtype
    width: int


@record
@dataclass(frozen=True)
class KernelTiming:
    """The kernels that a worker chose, and their `timing`, which is None on a CPU or on a full card.

    `missing` says why each faster kernel is not in use.
    """

    kernel: str
    missing: dict[str, str]
    dense: str
    timing: Timing | None


@dataclass(frozen=True)
class TimePattern(Request[KernelTiming]):
    """Chooses a pattern's kernel, and times its whole call against dense attention on a window of this size."""

    pattern: Pattern
    grid: Grid
    heads: int
    width: int
    dtype: torch.dtype
