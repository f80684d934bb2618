"""Measurements that tests and benchmarks share."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsp_core.diagnostics.figures import interleaved as interleaved
from sparsp_core.diagnostics.figures import speed_up as speed_up
from sparsp_core.diagnostics.figures import spread as spread
from sparsp_core.diagnostics.figures import timed as timed


def error(got: Tensor, expected: Tensor) -> float:
    return float((got.float() - expected.float()).norm() / expected.float().norm())


def with_outliers(times: float, dim: int = -1, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Noise [heads, tokens, width] in which one channel (or token) in 64 is larger, and which ones are not."""
    x = torch.randn(4, 2048, 128, generator=torch.Generator().manual_seed(seed))
    usual = torch.arange(x.shape[dim]) % 64 != 5
    x.movedim(dim, 0)[~usual] *= times
    return x.half(), usual


def peak_during(work: Callable[[], Any], measure: Callable[[], float], every: float) -> tuple[float, Any]:
    """The highest measurement, and the work's result."""
    done, seen = threading.Event(), [measure()]

    def watch() -> None:
        while not done.wait(every):
            seen[0] = max(seen[0], measure())

    (watcher := threading.Thread(target=watch)).start()
    try:
        result = work()
    finally:
        done.set()
        watcher.join()
    return seen[0], result
