"""Workers that check and time their device, its kernels and its links, on made-up tensors. They need only torch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.autotune import fault_of
from sparsp_core.attention.cache import FeatureCache
from sparsp_core.attention.exchanges.call import sdpa
from sparsp_core.attention.kernels import choice, kitchen
from sparsp_core.attention.kernels.checks import check_kernel, check_sol
from sparsp_core.attention.kernels.portable import gathered
from sparsp_core.attention.mask import Kernel
from sparsp_core.attention.patterns import Pattern
from sparsp_core.attention.placement import owners_for
from sparsp_core.attention.rank import ModelCall, Rank
from sparsp_core.attention.routing import Spread
from sparsp_core.attention.tiles import Grid
from sparsp_core.diagnostics import attention_calls
from sparsp_core.diagnostics.figures import Row
from sparsp_core.pool.requests import Request, serves
from sparsp_core.worker.probes import has_bf16
from sparsp_core.worker.service import Service

SERVICE = "sparsp_core.diagnostics.service:CheckService"
_BUSY_CYCLES = 10_000_000


def model_call_for(spread: Spread, exchange: str, **more: Any) -> ModelCall:
    sparse = None if spread.pattern.name == "dense" else 0
    workers = (tuple(range(spread.ranks)),)
    return ModelCall(
        model="",
        label="",
        workers=workers,
        spread=spread,
        first_sparse=sparse,
        exchange=exchange,
        dense_exchange=exchange,
        **more,
    )


def even_spread(grid: Grid, pattern: Pattern, ranks: int) -> Spread:
    return Spread(grid, pattern, ranks, owners_for(pattern, grid, (1.0,) * ranks))


@dataclass(frozen=True)
class Attend(Request[Tensor | None]):
    """Runs attention across the workers on whole tensors [3, heads, tokens, width]. The first rank has the result."""

    model_call: ModelCall
    qkv: Tensor


@dataclass(frozen=True)
class Swap(Request[int]):
    """Has workers 0 and 1 swap `count` values that are not computed yet, and say how many arrived wrong."""

    count: int


@dataclass(frozen=True)
class CheckOutOfMemory(Request[list[int] | str | None]):
    """Has worker 0 send what worker 1 has no room for, and then [0, 1, 2]. Worker 1 says what it got."""


@dataclass(frozen=True)
class CheckKernels(Request[dict[str, str | None]]):
    """Checks each sparse kernel in each dtype and width, and returns its fault if it has one."""


@dataclass(frozen=True)
class TimeCalls(Request[list[Row]]):
    """Times whole attention calls with each kernel."""

    grid: Grid
    heads: int


class CheckService(Service):
    _cache = FeatureCache()

    def _rank(self, model_call: ModelCall) -> Rank:
        return Rank(model_call, self.link, self._cache, lambda keys, _: keys)

    @serves(Attend)
    def attend(self, request: Attend) -> Tensor | None:
        rank, qkv = self._rank(request.model_call), request.qkv
        return rank.gather(rank.attend(rank.cut(qkv, 2).unbind(), 0, sdpa), 1, 0)

    @serves(Swap)
    def swap(self, request: Swap) -> int:
        link, me, wrong = self.link, self.link.mesh.me, []
        places = torch.arange(request.count, device=self.device)
        for number in range(6):
            torch.cuda._sleep(_BUSY_CYCLES)  # the card falls behind this thread
            link.send([1 - me], "kv", [places + 2 * number + me])
            torch.full_like(places, -1)  # which takes the sent tensor's memory, if that was let go too early
        for number in range(6):
            torch.cuda._sleep(_BUSY_CYCLES)
            wrong.append((link.receive(1 - me, "kv")[0] != places + 2 * number + 1 - me).sum())
        return int(sum(wrong))

    @serves(CheckOutOfMemory)
    def starve(self, _: CheckOutOfMemory) -> list[int] | str | None:
        link, size = self.link, 512 << 20
        if link.mesh.me == 0:
            link.receive(1, "ready")
            link.send([1], "kv", [torch.ones(size, dtype=torch.uint8, device=self.device)])
            link.send([1], "kv", [torch.arange(3, device=self.device)])
            return None
        self.hardware.release()
        self.hardware.cap(self.hardware.memory().held + size // 2)
        link.send([0], "ready", [])
        try:
            link.receive(0, "kv")
        except torch.OutOfMemoryError:
            return link.receive(0, "kv")[0].tolist()
        finally:
            self.cap_memory()
        return "it had room"

    def _kernel_checks(self, dtype: torch.dtype, width: int) -> dict[str, Callable[[], None]]:
        """Returns a check for each kernel that is installed."""
        device, kernels = self.device, dict[str, Kernel](portable=gathered)
        checks: dict[str, Callable[[], None]] = {}
        if dtype != torch.float32:
            fault_of(lambda: kernels.update(choice.triton_kernels(device, width, (128, 128))))
            if width == 128 and not fault_of(lambda: kitchen.installed(device)):
                checks["comfy-kitchen"] = functools.partial(check_sol, kitchen.installed(device), device, dtype, width)
        return checks | {
            name: functools.partial(check_kernel, each, device, dtype, width) for name, each in kernels.items()
        }

    @serves(CheckKernels)
    def check_kernels(self, _: CheckKernels) -> dict[str, str | None]:
        halves = [torch.float16, torch.bfloat16][: 1 + has_bf16(self.device)] if self.device.type == "cuda" else []
        return {
            f"{name}, {dtype}, width {width}": fault_of(check)
            for dtype in (torch.float32, *halves)
            for width in (64, 128)
            for name, check in self._kernel_checks(dtype, width).items()
        }

    @serves(TimeCalls)
    def time_calls(self, request: TimeCalls) -> list[Row]:
        return list(attention_calls.rows(self.device, [request.grid], request.heads, flex=False))
