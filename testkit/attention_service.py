"""Workers that time attention alone, on made-up tensors. They need only torch. The tests use them too."""

from collections.abc import Sequence
from dataclasses import dataclass
from unittest import mock

import torch
from torch import Tensor

from sparsp_core.attention.exchanges.call import sdpa
from sparsp_core.attention.kernels.choice import choose
from sparsp_core.attention.mask import Partial, TileMask
from sparsp_core.attention.rank import ModelCall, Rank
from sparsp_core.diagnostics.service import Attend as Attend
from sparsp_core.diagnostics.service import CheckService
from sparsp_core.diagnostics.service import even_spread as even_spread
from sparsp_core.diagnostics.service import model_call_for as model_call_for
from sparsp_core.planner import cost
from sparsp_core.pool.requests import Request, serves
from sparsp_core.timing import clock
from testkit.slow_link import SlowLink

SERVICE = "testkit.attention_service:AttentionService"


@dataclass(frozen=True)
class TimeAttention(Request[float]):
    """Besides the exchanges, `way` may be the baselines: ring and blocking ulysses."""

    model_call: ModelCall
    shape: tuple[int, int]
    way: str


class AttentionService(SlowLink, CheckService):
    def _ring(self, rank: Rank, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The baseline: all K/V goes round, and each part travels while the one before is attended."""
        routing, part = rank.routing, Partial.nothing(q)
        ranks, me, own = routing.spread.ranks, rank.index, routing.masks[0]
        kernel = choose(q.device, q.dtype, q.shape[-1], routing.spread.pattern).kernel
        for turn in range(ranks):
            if turn + 1 < ranks:
                self.link.send([(me + 1) % ranks], "ring", [k, v])
            part = kernel(q, k, v, TileMask(own.allowed, own.queries, routing.keys_of[(me - turn) % ranks]), part)
            if turn + 1 < ranks:
                k, v = self.link.receive((me - 1) % ranks, "ring")
        return part.out

    @serves(TimeAttention)
    def time_attention(self, request: TimeAttention) -> float:
        rank, shape, way = self._rank(request.model_call), request.shape, request.way
        dtype = torch.float16 if self.device.type == "cuda" else torch.float32
        qkv: Sequence[Tensor] = torch.randn(
            3, shape[0], rank.carried, shape[1], device=self.device, dtype=dtype
        ).unbind()
        others = rank.routing.others
        self.link.send(others, "start", [])
        for other in others:
            self.link.receive(other, "start")
        start = clock(self.device)
        with mock.patch.object(cost, "QUERIES_PER_GROUP", 1 << 40 if "blocking" in way else cost.QUERIES_PER_GROUP):
            self._ring(rank, *qkv) if way == "ring" else rank.attend(qkv, 0, sdpa)
        return clock(self.device) - start
