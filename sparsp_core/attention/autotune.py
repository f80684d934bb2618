"""The autotuner, which checks and times ways to compute attention on a device, and caches the times."""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

from sparsp_core import disk_cache
from sparsp_core.out_of_memory import is_out_of_memory
from sparsp_core.timing import best_time
from sparsp_core.transport.values import record

Way = TypeVar("Way")
Run = Callable[[], object]

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_PACKAGES = ("triton", "triton-windows", "comfy-kitchen")
_ENOUGH_SECONDS = 1.0
_REVISION = 1  # of our kernels; a higher one makes every card time them again


@functools.cache
def setting(device: torch.device) -> str:
    """Returns all that a timing depends on besides the work: the card and the versions of what runs on it."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    found = (each for package in _PACKAGES for each in importlib.metadata.distributions(name=package))
    versions = [f"torch {torch.__version__}", *(f"{each.name} {each.version}" for each in found)]
    return f"{name}, {', '.join(versions)}, kernels {_REVISION}"


def fault_of(attempt: Callable[[], object]) -> str | None:
    """Returns why an attempt failed, or None. A full card says nothing about a kernel, so that error is passed on."""
    try:
        attempt()
    except AssertionError:
        return "gives wrong results"
    except Exception as error:  # Triton can fail in many ways on a machine that lacks its compiler
        if is_out_of_memory(error):
            raise
        return f"does not run ({type(error).__name__}: {str(error)[:200]})"
    return None


def fastest_correct(
    ways: Mapping[str, Way],
    check: Callable[[Way], None],
    run: Callable[[Way], object],
    device: torch.device,
    subject: str,
) -> tuple[str | None, dict[str, str]]:
    """Returns the name of the fastest way that passes `check`, or None, and a sentence on each way.

    Only the times of `run` are cached. So a later start checks the winner again, and tries again what failed.
    """
    key = f"{subject} on {setting(device)}"
    known: dict[str, float] = disk_cache.load(key) or {}
    seconds, faults = {name: known[name] for name in ways if name in known}, {}

    def enter(name: str) -> None:
        check(ways[name])
        if name not in seconds:
            seconds[name] = best_time(functools.partial(run, ways[name]), device, 5)

    def passes(name: str) -> bool:
        if fault := fault_of(functools.partial(enter, name)):
            faults[name] = fault
            seconds.pop(name, None)
        return not fault

    checked = [name for name in ways if name not in known and passes(name)]
    ranked = sorted(seconds, key=seconds.__getitem__)
    winner = next((name for name in ranked if name in checked or passes(name)), None)
    if seconds != known:
        disk_cache.store(key, seconds)
    results = faults | {name: f"is right and took {1000 * time:.2f} ms" for name, time in seconds.items()}
    return winner, {name: f"{name} {results[name]}" for name in ways}


@record
@dataclass(frozen=True)
class Timing:
    """A benchmark's result: dense attention's rate, and the `ratio` of the other way's time to the dense call's."""

    dense_flops: float
    ratio: float


_timings: dict[str, Timing] = {}


def against_dense(
    subject: str, device: torch.device, ways: Callable[[], tuple[torch.Tensor, Run, Run]], *, on_disk: bool = True
) -> Timing:
    """Times a way of attention against the dense one, once. `ways` makes the queries, the dense way and the other."""
    key = f"{subject} on {setting(device)}"
    if key not in _timings and on_disk and (kept := disk_cache.load(key)):
        _timings[key] = Timing(*kept)
    if key not in _timings:
        q, *both = ways()
        dense, other = (best_time(way, device, 4, _ENOUGH_SECONDS) for way in both)
        _timings[key] = Timing(4 * q.numel() * q.shape[1] / dense, other / dense)
        if on_disk:
            disk_cache.store(key, dataclasses.astuple(_timings[key]))
    return _timings[key]
