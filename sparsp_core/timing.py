"""Timing work that may run on a card."""

import time
from collections.abc import Callable

import torch


def clock(device: torch.device) -> float:
    """The time once this thread's work on the device is done."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()


def best_time(work: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """The shortest of a few runs, which leaves out warming up and other programs."""
    seconds = []
    for _ in range(repeats):
        start = clock(device)
        work()
        seconds.append(clock(device) - start)
    return min(seconds)
