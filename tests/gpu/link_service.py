"""Workers that put their links to the tests that only a card can fail."""

from dataclasses import dataclass
from unittest import mock

import torch

from benchmarks.attention_service import AttentionService
from sparsp_core.pool.protocol import Request, serves

SERVICE = "tests.gpu.link_service:LinkTestService"


@dataclass(frozen=True)
class Swap(Request):
    """Workers 0 and 1 send each other `count` values that are not computed yet, and say how many arrived wrong."""

    count: int


@dataclass(frozen=True)
class Starve(Request):
    """Worker 0 sends what worker 1 has no room for, and then something small. Worker 1 says what it got."""


@dataclass(frozen=True)
class Break(Request):
    """From now on this function of `copier` orders nothing."""

    function: str


class LinkTestService(AttentionService):
    @serves(Break)
    def break_function(self, request):
        mock.patch(f"sparsp_core.transport.copier.{request.function}", lambda *_: None).start()

    @serves(Swap)
    def swap(self, request):
        link, me, wrong = self.link, self.link.mesh.me, []
        places = torch.arange(request.count, device=self.device)
        for number in range(6):
            torch.cuda._sleep(10_000_000)  # the card falls behind this thread
            link.send([1 - me], "kv", [places + 2 * number + me])
            torch.full_like(places, -1)  # which takes the sent tensor's memory, if that was let go too early
        for number in range(6):
            torch.cuda._sleep(10_000_000)
            wrong.append((link.receive(1 - me, "kv")[0] != places + 2 * number + 1 - me).sum())
        return int(sum(wrong))

    @serves(Starve)
    def starve(self, _):
        link, size = self.link, 512 << 20
        if link.mesh.me == 0:
            link.receive(1, "ready")
            link.send([1], "kv", [torch.ones(size, dtype=torch.uint8, device=self.device)])
            link.send([1], "kv", [torch.arange(3, device=self.device)])
            return None
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + size // 2
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        link.send([0], "ready", [])
        try:
            link.receive(0, "kv")
        except torch.OutOfMemoryError:
            return link.receive(0, "kv")[0].tolist()
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return "it had room"
