"""The requests that open, test and meter a worker's links."""

import time
from dataclasses import dataclass

import torch

from sparsp_core.pool.protocol import Request, serves
from sparsp_core.worker.link import Link


@dataclass(frozen=True, kw_only=True)
class Begin(Request[None]):
    """A run starts, and the meter with it."""

    trace: bool = False
    link_precision: str = "exact"


@dataclass(frozen=True)
class ReadSpans(Request[list[tuple[str, str, float, float]]]):
    """The timeline of a traced run."""


@dataclass(frozen=True)
class Throttle(Request[None]):
    bytes_per_second: float | None


@dataclass(frozen=True, kw_only=True)
class Connect(Request[None]):
    """Move tensors over torch.distributed from now on or, with no store, over the rings again."""

    store: str | None
    workers: int


@dataclass(frozen=True, kw_only=True)
class ProbeLink(Request[float | bool]):
    """The sender answers with its best bytes per second, and each reader whether each burst ended right."""

    sender: int
    readers: list[int]
    size: int
    repeats: int
    burst: int = 1


class LinkService:
    link: Link

    @serves(Begin)
    def begin(self, request: Begin) -> None:
        self.link.meter.restart(request.trace)
        self.link.precision = request.link_precision

    @serves(ReadSpans)
    def read_spans(self, _: ReadSpans) -> list[tuple[str, str, float, float]]:
        return self.link.meter.spans

    @serves(Throttle)
    def throttle(self, request: Throttle) -> None:
        self.link.mesh.bytes_per_second = request.bytes_per_second

    @serves(Connect)
    def connect(self, request: Connect) -> None:
        from sparsp_core.transport.distributed import DistributedCarrier

        me, store, device = self.link.mesh.me, request.store, self.link.device
        peers = [peer for peer in range(request.workers) if peer != me]
        self.link.mesh.carriers = {p: DistributedCarrier(store, me, p, device) for p in peers} if store else {}

    @serves(ProbeLink)
    def probe_link(self, request: ProbeLink) -> float | bool:
        sender, readers, size, repeats, burst = vars(request).values()
        link, right, seconds = self.link, True, []
        for repeat in range(repeats):
            content = torch.arange(size // 4, dtype=torch.int32, device=link.device) * 40503 + (sender + 16 * repeat)
            if link.mesh.me == sender:
                for reader in readers:
                    link.receive(reader, "ready")
                start = time.perf_counter()
                for _ in range(burst):
                    link.send(readers, "test", [content])
                for reader in readers:
                    link.receive(reader, "taken")
                seconds.append(time.perf_counter() - start)
            else:
                link.send([sender], "ready", [])
                for _ in range(burst):
                    (arrived,) = link.receive(sender, "test")
                link.send([sender], "taken", [])
                right &= torch.equal(arrived, content)
        return burst * size / min(seconds) if seconds else right
