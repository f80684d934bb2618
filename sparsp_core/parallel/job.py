"""A job: one forward pass of one batch item, through every stage."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sparsp_core.attention.routing import Spread
from sparsp_core.pool.protocol import Request
from sparsp_core.transport.values import record


@record
@dataclass(frozen=True, kw_only=True)
class Job:
    """Layers from `first_sparse` on use the spread's pattern.

    `keep` is an entry to make in the feature cache (its name, first latent and count) and `use` one to read (its
    name, and whether this is the last use); `drop` names entries that no job will read. With `observe`, each
    worker reports what a dynamic pattern chose.
    """

    model: str
    label: str
    workers: tuple[tuple[int, ...], ...]
    spread: Spread
    first_sparse: int | None
    exchange: str
    dense_exchange: str
    keep: tuple[str, int, int] | None = None
    use: tuple[str, bool] | None = None
    drop: tuple[str, ...] = ()
    observe: bool = False


@record
@dataclass(frozen=True)
class Patching:
    """Torch's `switches` for a job, and the `edition` of the model's patches that the workers were sent, if it has any.

    With `inner`, the host has run the network's forward as far as its wrappers, and the job is the rest.
    """

    switches: dict[str, Any]
    edition: int | None = None
    inner: bool = False


@record
@dataclass(frozen=True)
class Problem:
    """What a patch does, and what follows: tokens stay "whole", branches stay "together", or it is "unfit" for both.

    One that is "sparse" cannot go with a pattern of ours.
    """

    kind: str
    cause: str


class PatchError(Exception):
    """A job's output cannot be trusted, because of its patches."""

    def __init__(self, edition: int, problem: Problem) -> None:
        super().__init__(problem.cause)
        self.edition, self.problem = edition, problem


@record
@dataclass(frozen=True)
class Outcome:
    """A worker's answer to a job. Only the last stage's first rank has the `output`.

    A worker that reports a `problem` with an edition of patches has left the job, so its peers may never answer.
    """

    output: Any
    demand: Tensor | None
    problem: tuple[int, Problem] | None = None


@dataclass(frozen=True)
class RunJob(Request[Outcome]):
    """As a `trial`, each worker tries the model's adapter on its own, and its output is the problems that it found."""

    job: Job
    inputs: dict[str, Any]
    patching: Patching | None = None
    trial: bool = False
