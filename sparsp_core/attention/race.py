"""Times a pattern's whole call against dense attention on one device, at a job's size."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsp_core import remembered
from sparsp_core.attention.exchanges.call import Call, Dense
from sparsp_core.attention.exchanges.routed import routed
from sparsp_core.attention.kernels.checks import made_up
from sparsp_core.attention.kernels.choice import Choice
from sparsp_core.attention.kernels.contest import setting
from sparsp_core.attention.patterns import Pattern
from sparsp_core.attention.placement import owners_for
from sparsp_core.attention.routing import Routing, Spread
from sparsp_core.attention.tiles import Grid
from sparsp_core.timing import best_time
from sparsp_core.transport.values import record
from sparsp_core.worker.out_of_memory import is_out_of_memory

# Bounds on one call. They let Wan 1.3B at 480p be timed whole, and take an RTX 3060 under half a second.
_MOST_BYTES = 512 << 20
_MOST_FLOPS = 1e13
_ENOUGH_SECONDS = 1.0


@record
@dataclass(frozen=True)
class Timing:
    """`dense_flops` is dense attention's rate, and `ratio` the sparse call's time over the dense call's."""

    dense_flops: float
    ratio: float


class _Nobody:
    def send(self, ranks: Iterable[int], tag: str, tensors: Sequence[Tensor]) -> None:
        pass

    def receive(self, rank: int, tag: str) -> Sequence[Tensor]:
        raise AssertionError("a lone rank has no peers")


def lone_call(pattern: Pattern, grid: Grid, qkv: Tensor, choice: Choice, dense: Dense) -> Call:
    """A whole window on one rank, for `routed` to run."""
    routing = Routing(Spread(grid, pattern, 1, owners_for(pattern, grid, (1.0,))), 0, qkv.device)
    return Call(qkv[0], qkv[1], qkv[2], routing, _Nobody(), dense, choice)


def bounded(grid: Grid, heads: int, width: int, dtype: torch.dtype) -> tuple[Grid, int]:
    """Fewer heads, since each costs the same. Then fewer latents, which can only understate the pattern's gain."""

    def heads_that_fit(grid: Grid) -> int:
        values = grid.tokens * width
        return int(min(_MOST_BYTES / (4 * values * dtype.itemsize), _MOST_FLOPS / (4 * values * grid.tokens)))

    while not heads_that_fit(grid) and grid.latents > 1:
        grid = dataclasses.replace(grid, latents=grid.latents * 3 // 4)
    return grid, max(1, min(heads, heads_that_fit(grid)))


def _measure(call: Call) -> Timing:
    q, device = call.q, call.q.device
    seconds = best_time(lambda: call.dense(q, call.k, call.v, None), device, 4, _ENOUGH_SECONDS)
    return Timing(
        4 * q.numel() * q.shape[1] / seconds, best_time(lambda: routed(call), device, 4, _ENOUGH_SECONDS) / seconds
    )


_timings: dict[str, Timing] = {}


def race(
    pattern: Pattern,
    grid: Grid,
    heads: int,
    width: int,
    dtype: torch.dtype,
    device: torch.device,
    choice: Choice,
    dense: Dense,
    dense_name: str,
) -> Timing | None:
    """None if the card has no room for it now. A timing is remembered, so that only the first such job pays."""
    grid, heads = bounded(grid, heads, width, dtype)
    cuda = torch.backends.cuda
    switches = cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
    key = (
        f"{pattern} by {choice.variant} against {dense_name} {switches}, "
        f"for {grid}, {heads} heads of {width}, {dtype}, on {setting(device)}"
    )
    if key not in _timings and (kept := remembered.recall(key)):
        _timings[key] = Timing(*kept)
    if key not in _timings:
        try:
            qkv = made_up(grid.tokens, heads, width, device, dtype)
            _timings[key] = _measure(lone_call(pattern, grid, qkv, choice, dense))
        except RuntimeError as error:
            if is_out_of_memory(error):
                return None
            raise
        remembered.keep(key, dataclasses.astuple(_timings[key]))
    return _timings[key]
