"""The requests that open, test and meter a worker's links."""

import itertools
import time
from dataclasses import dataclass

import torch

from sparsp_core import limits
from sparsp_core.pool.protocol import Request, serves
from sparsp_core.timing import clock
from sparsp_core.worker.link import Link

_STRIDE = 64  # values between the starts of a burst's messages in one pattern, which keeps them aligned


@dataclass(frozen=True, kw_only=True)
class Begin(Request[None]):
    """A run starts, and the meter with it."""

    trace: bool = False
    link_precision: str = "exact"


@dataclass(frozen=True)
class ReadSpans(Request[list[tuple[str, str, float, float]]]):
    """The timeline of a traced run."""


@dataclass(frozen=True, kw_only=True)
class Connect(Request[None]):
    """Move tensors over torch.distributed from now on or, with no store, over the rings again."""

    store: str | None
    workers: int


@dataclass(frozen=True, kw_only=True)
class ProbeLink(Request[tuple[float, list[int]]]):
    """All `senders` at once give each of the other `workers` a `burst` of messages of `size` bytes.

    Each worker answers with the seconds of its fastest round, and the senders whose bytes arrived wrong.
    """

    workers: list[int]
    senders: list[int]
    size: int
    burst: int
    rounds: int


class LinkService:
    link: Link

    @serves(Begin)
    def begin(self, request: Begin) -> None:
        self.link.meter.restart(request.trace)
        self.link.precision = request.link_precision

    @serves(ReadSpans)
    def read_spans(self, _: ReadSpans) -> list[tuple[str, str, float, float]]:
        return self.link.meter.spans

    @serves(Connect)
    def connect(self, request: Connect) -> None:
        from sparsp_core.transport.distributed import DistributedCarrier

        mesh, store = self.link.mesh, request.store
        mesh.carry_by(DistributedCarrier(store, mesh.me, request.workers, self.link.device) if store else None)

    @serves(ProbeLink)
    def probe_link(self, request: ProbeLink) -> tuple[float, list[int]]:
        # Until it has freed a large block, as any job makes it do, glibc gives each message fresh pages, which is slow.
        torch.empty(30 << 20, dtype=torch.uint8)
        rounds = [self._probe_once(request, number) for number in range(request.rounds)]
        return min(seconds for seconds, _ in rounds), sorted({sender for _, wrong in rounds for sender in wrong})

    def _probe_once(self, request: ProbeLink, number: int) -> tuple[float, set[int]]:
        link, me, count = self.link, self.link.mesh.me, request.size // 4
        # Each starts with the worker after itself, so that they do not all begin on the same reader.
        others = sorted(set(request.workers) - {me}, key=lambda worker: (worker < me, worker))
        readers, senders = others * (me in request.senders), [other for other in others if other in request.senders]
        pattern = torch.arange(count + _STRIDE * request.burst, dtype=torch.int32, device=link.device) * 40503

        def contents(sender: int, reader: int) -> list[torch.Tensor]:
            """No two messages are alike, so bytes that are stale or meant for another reader show."""
            whole = pattern + (number * limits.WORKERS + sender) * limits.WORKERS + reader
            return [whole[_STRIDE * index :][:count] for index in range(request.burst)]

        outgoing = {reader: contents(me, reader) for reader in readers}
        clock(link.device)
        link.send(others, "ready", [])
        for other in others:
            link.receive(other, "ready")
        start = time.perf_counter()
        for index, reader in itertools.product(range(request.burst), readers):
            link.send([reader], "test", [outgoing[reader][index]])
        arrived = {sender: [link.receive(sender, "test")[0] for _ in range(request.burst)] for sender in senders}
        link.send(senders, "taken", [])
        for reader in readers:
            link.receive(reader, "taken")
        seconds = time.perf_counter() - start
        link.send(others, "done", [])  # checking would slow those that are still being timed
        for other in others:
            link.receive(other, "done")
        return seconds, {
            sender for sender in senders if not all(map(torch.equal, arrived[sender], contents(sender, me)))
        }
