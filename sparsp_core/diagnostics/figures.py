"""Interleaved timing, and the figures that benchmarks and checks make of their measurements."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

Row = tuple[str, dict[str, Any]]  # a name and its figures


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(runs: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    """Returns each run's seconds. The runs take turns, so that a change in the machine's load affects them all."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            seconds[name].append(run())
    return seconds


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": round(statistics.median(values), 3), "low": round(min(values), 3), "high": round(max(values), 3)}


def speed_up(baseline: Sequence[float], ours: Sequence[float]) -> dict[str, float]:
    return spread([theirs / mine for theirs, mine in zip(baseline, ours, strict=True)])


def compared(what: str, got: Tensor, expected: Tensor, tolerance: float) -> str:
    """Returns a line with the relative error, or raises if that is over the tolerance or NaN."""
    error = float((got.cpu() - expected.cpu()).norm() / expected.cpu().norm())
    if not error < tolerance:
        raise RuntimeError(f"{what}: relative error {error:.1e}, over {tolerance:.0e}")
    return f"{what}: relative error {error:.1e}"
