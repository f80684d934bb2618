"""Timing work that may run on a card."""

import math
import time
from collections.abc import Callable

import torch


def clock(device: torch.device) -> float:
    """Returns the time, after waiting for this thread's work on the device."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()


def best_time(work: Callable[[], object], device: torch.device, repeats: int = 3, enough: float = math.inf) -> float:
    """Returns the seconds of the shortest of a few runs, which leaves out warming up and other programs.

    From the second run on, it stops once the runs have taken `enough` seconds together.
    """
    seconds: list[float] = []
    while len(seconds) < repeats and (len(seconds) < 2 or sum(seconds) < enough):
        start = clock(device)
        work()
        seconds.append(clock(device) - start)
    return min(seconds)
