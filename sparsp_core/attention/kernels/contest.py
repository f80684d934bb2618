"""Choosing among ways to compute one thing: the fastest of those that are right on this device."""

import functools
import importlib.metadata
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from sparsp_core import remembered
from sparsp_core.timing import best_time
from sparsp_core.worker.out_of_memory import is_out_of_memory

Way = TypeVar("Way")

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_PACKAGES = ("triton", "triton-windows", "comfy-kitchen")
_REVISION = 1  # of our kernels; a higher one makes every card time them again


@functools.cache
def setting(device: torch.device) -> str:
    """All that a timing depends on besides the work: the card and the versions of what runs on it."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    found = (each for package in _PACKAGES for each in importlib.metadata.distributions(name=package))
    versions = [f"torch {torch.__version__}", *(f"{each.name} {each.version}" for each in found)]
    return f"{name}, {', '.join(versions)}, kernels {_REVISION}"


def fault_of(attempt: Callable[[], object]) -> str | None:
    """Why an attempt failed, or None. A full card says nothing about a kernel, so that error is passed on."""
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
    trial: Callable[[Way], object],
    device: torch.device,
    subject: str,
) -> tuple[str | None, dict[str, str]]:
    """The winner's name, if any way passes `check`, and a sentence on each.

    Only the times of `trial` are remembered. So a later start checks the winner again, and tries again what failed.
    """
    key = f"{subject} on {setting(device)}"
    known: dict[str, float] = remembered.recall(key) or {}
    seconds, faults = {name: known[name] for name in ways if name in known}, {}

    def enter(name: str) -> None:
        check(ways[name])
        if name not in seconds:
            seconds[name] = best_time(functools.partial(trial, ways[name]), device, 5)

    def passes(name: str) -> bool:
        if fault := fault_of(functools.partial(enter, name)):
            faults[name] = fault
            seconds.pop(name, None)
        return not fault

    checked = [name for name in ways if name not in known and passes(name)]
    ranked = sorted(seconds, key=seconds.__getitem__)
    winner = next((name for name in ranked if name in checked or passes(name)), None)
    if seconds != known:
        remembered.keep(key, seconds)
    verdicts = faults | {name: f"is right and took {1000 * time:.2f} ms" for name, time in seconds.items()}
    return winner, {name: f"{name} {verdicts[name]}" for name in ways}
