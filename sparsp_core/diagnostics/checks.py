"""The checks that only a card can fail, on a pool of `CheckService`. Each gives lines, and raises if it fails."""

from collections.abc import Iterator

import torch

from sparsp_core.attention.benchmark import lone_call
from sparsp_core.attention.exchanges.call import sdpa
from sparsp_core.attention.exchanges.routed import routed
from sparsp_core.attention.kernels.checks import random_qkv
from sparsp_core.attention.kernels.choice import KernelChoice
from sparsp_core.attention.patterns import Pattern
from sparsp_core.attention.tiles import Grid
from sparsp_core.diagnostics.attention_calls import RADIAL, SOL, SPARGE
from sparsp_core.diagnostics.figures import compared
from sparsp_core.diagnostics.service import Attend, CheckKernels, CheckOutOfMemory, Swap, even_spread, model_call_for
from sparsp_core.pool.pool import Pool
from sparsp_core.pool.requests import Begin

_GRID, _HEADS, _WIDTH = Grid(8, 10, 13), 5, 64
_EXACT = 1e-3
_ROUNDED = 3e-2  # for int8, and for dynamic patterns, in which rounding may choose another tile
_CASES = (
    (Pattern(), "exact", _EXACT),
    (RADIAL, "exact", _EXACT),
    (SOL, "exact", _ROUNDED),
    (SPARGE, "exact", _ROUNDED),
    (RADIAL, "int8", _ROUNDED),
)


def kernels(pool: Pool, workers: list[int]) -> Iterator[str]:
    """Checks that no kernel is wrong. Only the portable one must run, since one that does not is never chosen."""
    failed = []
    for worker, faults in zip(workers, pool.call(workers, CheckKernels()), strict=True):
        for name, fault in faults.items():
            yield (line := f"{pool.devices[worker].name} {name} {fault or 'is right'}")
            if fault and (name.startswith("portable") or not fault.startswith("does not run")):
                failed.append(line)
    if failed:
        raise RuntimeError("; ".join(failed))


def _on_one_rank(pattern: Pattern, qkv: torch.Tensor) -> torch.Tensor:
    """Returns the reference: attention on one rank, which holds its tokens in the order of the pattern's tiles."""
    if pattern.name == "dense":
        return sdpa(qkv[0], qkv[1], qkv[2], None)
    order = lone_call(pattern, _GRID, qkv, KernelChoice("", "", ""), sdpa).routing.tokens
    return routed(lone_call(pattern, _GRID, qkv[:, :, order], KernelChoice("", "", ""), sdpa))[:, order.argsort()]


def exchanges(pool: Pool, repeats: int) -> Iterator[str]:
    """Compares attention across all workers with one rank on the CPU. A missing wait shows only in some `repeats`."""
    qkv = random_qkv(_GRID.tokens, _HEADS, _WIDTH, torch.device("cpu"), torch.float32).contiguous()
    for pattern, precision, tolerance in _CASES:
        expected = _on_one_rank(pattern, qkv)
        pool.call(pool.everyone, Begin(link_precision=precision))
        for exchange in ("routed", "ulysses"):
            model_call = model_call_for(even_spread(_GRID, pattern, len(pool.everyone)), exchange)
            for _ in range(repeats):
                got = pool.call(pool.everyone, Attend(model_call, qkv))[0]
                assert got is not None
                line = compared(f"{pattern.name}, {exchange}, {precision}", got, expected, tolerance)
            yield line


def copies(pool: Pool, counts: tuple[int, ...]) -> Iterator[str]:
    """Checks the copies between the first two workers, which must be on cards."""
    pool.call(pool.everyone, Begin())
    for count in counts:
        if wrong := sum(pool.call([0, 1], Swap(count))):
            raise RuntimeError(f"{wrong} values arrived wrong, in messages of {count}")
        yield f"messages of {count} value(s) wait for the compute, and keep their memory"
    if (got := pool.call([0, 1], CheckOutOfMemory())[1]) != [0, 1, 2]:
        raise RuntimeError(f"a worker that had no room for a message did not stay in step: {got}")
    yield "a worker's memory cap holds, and it stays in step after a message that it had no room for"
