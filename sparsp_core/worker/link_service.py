"""The requests that open, test and meter a worker's links."""

import itertools
import time
from collections.abc import Iterable

import torch

from sparsp_core.pool.requests import Begin, Connect, Cross, LinkPayload, ProbeLink, ReadSpans, serves
from sparsp_core.timing import clock
from sparsp_core.transport.link import Link

_STRIDE = 64  # values between the starts of a probe's messages in one pattern, which keeps them aligned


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

    @serves(Cross)
    def cross(self, request: Cross) -> None:
        link = self.link
        # All take their peers in the same order, so none waits for one that waits for it.
        groups = {peer: _pair(link, peer, address) for peer, address in sorted(request.binds[link.mesh.me].items())}
        for peer, group in groups.items():
            link.mesh.cross(peer, group, bytes.fromhex(request.key))

    @serves(LinkPayload)
    def take_payload(self, _: LinkPayload) -> None:
        pass

    @serves(ProbeLink)
    def probe_link(self, request: ProbeLink) -> tuple[float, list[int]]:
        # Until it has freed a large block, as any run makes it do, glibc gives each message fresh pages, which is slow.
        torch.empty(30 << 20, dtype=torch.uint8)
        rounds = [_probe_once(self.link, request, number) for number in range(request.rounds)]
        return min(seconds for seconds, _ in rounds), sorted({sender for _, wrong in rounds for sender in wrong})


def _pair(link: Link, peer: int, address: str) -> object:
    from sparsp_core.transport import distributed

    def tell(key: str, value: str) -> None:
        link.mesh.send([peer], f"{link.request}/meet", {"entry": [key, value]})

    return distributed.pair(int(link.mesh.me > peer), address, tell, lambda: link.take(peer, "meet").body["entry"])


def _meet(link: Link, others: list[int]) -> None:
    link.send(others, "here", [])
    for other in others:
        link.receive(other, "here")


def _probe_once(link: Link, request: ProbeLink, number: int) -> tuple[float, set[int]]:
    me, count, burst, width = link.mesh.me, request.size // 4, request.burst, max(request.workers) + 1
    # Each starts with the worker after itself, so that they do not all begin on the same reader.
    others = sorted(set(request.workers) - {me}, key=lambda worker: (worker < me, worker))
    readers, senders = others * (me in request.senders), [other for other in others[::-1] if other in request.senders]
    pattern = torch.arange(count + _STRIDE * width * width * burst, dtype=torch.int32, device=link.device)
    pattern.mul_(40503).add_(number)

    def content(sender: int, reader: int, index: int) -> torch.Tensor:
        """Returns a test message that is like no other, so bytes that are stale or meant for another reader show."""
        return pattern[_STRIDE * ((sender * width + reader) * burst + index) :][:count]

    def faulty(arrivals: Iterable[tuple[int, int, torch.Tensor]]) -> set[int]:
        return {sender for index, sender, data in arrivals if not torch.equal(data, content(sender, me, index))}

    clock(link.device)
    _meet(link, others)
    start = time.perf_counter()
    for index, reader in itertools.product(range(burst), readers):
        link.send([reader], "test", [content(me, reader, index)])
    arrivals = ((i, sender, link.receive(sender, "test")[0]) for i in range(burst) for sender in senders)
    # A card checks each at once, since ComfyUI may have left it little room. On a CPU that would slow the copies.
    wrong, unchecked = (faulty(arrivals), []) if link.device.type == "cuda" else (set(), list(arrivals))
    link.send(senders, "taken", [])
    for reader in readers:
        link.receive(reader, "taken")
    seconds = time.perf_counter() - start
    _meet(link, others)
    return seconds, wrong | faulty(unchecked)
