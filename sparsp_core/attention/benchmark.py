"""Times a pattern's whole call against dense attention on one device, at a job's size."""

import dataclasses
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sparsp_core.attention.autotune import Run, Timing, against_dense
from sparsp_core.attention.exchanges.call import Call, Dense
from sparsp_core.attention.exchanges.routed import routed
from sparsp_core.attention.kernels.checks import random_qkv
from sparsp_core.attention.kernels.choice import KernelChoice
from sparsp_core.attention.patterns import Pattern
from sparsp_core.attention.placement import owners_for
from sparsp_core.attention.routing import Routing, Spread
from sparsp_core.attention.tiles import Grid
from sparsp_core.out_of_memory import is_out_of_memory

# Bounds on one call. They let Wan 1.3B at 480p be timed whole, and take an RTX 3060 under half a second.
_MOST_BYTES = 512 << 20
_MOST_FLOPS = 1e13


class _NoPeers:
    def send(self, ranks: Iterable[int], tag: str, tensors: Sequence[Tensor]) -> None:
        pass

    def receive(self, rank: int, tag: str) -> Sequence[Tensor]:
        raise AssertionError("a lone rank has no peers")


def lone_call(pattern: Pattern, grid: Grid, qkv: Tensor, choice: KernelChoice, dense: Dense) -> Call:
    """Builds a call that has a whole window on one rank, for `routed` to run."""
    routing = Routing(Spread(grid, pattern, 1, owners_for(pattern, grid, (1.0,))), 0, qkv.device)
    return Call(qkv[0], qkv[1], qkv[2], routing, _NoPeers(), dense, choice)


def bounded(grid: Grid, heads: int, width: int, dtype: torch.dtype) -> tuple[Grid, int]:
    """Returns a grid and a number of heads that are small enough to time.

    Heads go first, since each costs the same. Then latents do, which can only understate the pattern's gain.
    """

    def heads_that_fit(grid: Grid) -> int:
        values = grid.tokens * width
        return int(min(_MOST_BYTES / (4 * values * dtype.itemsize), _MOST_FLOPS / (4 * values * grid.tokens)))

    while not heads_that_fit(grid) and grid.latents > 1:
        grid = dataclasses.replace(grid, latents=grid.latents * 3 // 4)
    return grid, max(1, min(heads, heads_that_fit(grid)))


def time_pattern(
    pattern: Pattern,
    grid: Grid,
    heads: int,
    width: int,
    dtype: torch.dtype,
    device: torch.device,
    choice: KernelChoice,
    dense: Dense,
    dense_name: str,
) -> Timing | None:
    """Times a pattern against dense attention, or returns None if the card has no room. The result is cached."""
    grid, heads = bounded(grid, heads, width, dtype)
    cuda = torch.backends.cuda
    flags = cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
    subject = (
        f"{pattern} by {choice.variant} against {dense_name} {flags}, for {grid}, {heads} heads of {width}, {dtype},"
    )

    def ways() -> tuple[Tensor, Run, Run]:
        call = lone_call(pattern, grid, random_qkv(grid.tokens, heads, width, device, dtype), choice, dense)
        return call.q, lambda: dense(call.q, call.k, call.v, None), lambda: routed(call)

    try:
        return against_dense(subject, device, ways)
    except RuntimeError as error:
        if is_out_of_memory(error):
            return None
        raise
