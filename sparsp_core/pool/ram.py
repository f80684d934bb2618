"""How much of the machine's RAM a pool may still take."""

import contextlib
from pathlib import Path

import psutil

_CONTAINER = Path("/sys/fs/cgroup")


def _container_room() -> int | None:
    """A container's limit, less what it holds besides cached files. psutil sees only the machine around it."""
    with contextlib.suppress(OSError, ValueError, KeyError):  # there is no container, or its limit is "max"
        limit, used = (int((_CONTAINER / f"memory.{name}").read_text()) for name in ("max", "current"))
        counts = dict(line.split() for line in (_CONTAINER / "memory.stat").read_text().splitlines())
        return limit - used + int(counts["active_file"]) + int(counts["inactive_file"])
    return None


def free_bytes() -> tuple[int, int]:
    """What is free in RAM, and that together with the swap or page file."""
    ram, limit = psutil.virtual_memory().available, _container_room()
    both = ram
    with contextlib.suppress(RuntimeError):  # on Windows, its performance counters may be switched off
        both += psutil.swap_memory().free
    return (ram, both) if limit is None else (min(ram, limit), min(both, limit))
