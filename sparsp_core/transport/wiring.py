"""The pipes and shared memory that join a host and its workers, and how a child process inherits them.

Nothing here listens or has a name in the file system, so nothing can be left behind. It is the
transport's only code that differs between operating systems.
"""

import itertools
import mmap
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparsp_core.planner.memory import NoRoomError

if sys.platform == "win32":
    import msvcrt

HOST = -1
SLOTS = 8
SMALL_SLOT_BYTES = 2 << 20
_LARGE_SLOT_BYTES = 16 << 20
_WORKERS_RING_BYTES = 896 << 20  # for all of them together
_NO_MEMORY = (8, 14, 1450, 1455)  # Windows' error codes; the last says that the page file is too small
_GROWTH_PAUSES = (0.1, 0.5, 1.5, 3.0)  # seconds, between tries while the page file grows


def windows_lacks_memory(error: BaseException) -> bool:
    return getattr(error, "winerror", None) in _NO_MEMORY


def map_named(name: str, size: int) -> mmap.mmap:
    """Makes or opens shared memory on Windows, which refuses new memory for as long as its page file is growing."""
    options: dict[str, Any] = {"tagname": name}
    for pause in (0, *_GROWTH_PAUSES):
        time.sleep(pause)
        try:
            return mmap.mmap(-1, size, **options)
        except OSError as error:
            if not windows_lacks_memory(error):
                raise
    raise NoRoomError(
        f"The pool needs {size / 1e9:.1f} GB of RAM more, which Windows refused. Close other programs, use a smaller "
        "format such as fp8 or GGUF, or enlarge the page file."
    )


def slot_bytes(workers: int) -> list[int]:
    """The size of the slots in each ring, in worker order with the host's last. Only workers' peers get much data."""
    fitting = _WORKERS_RING_BYTES // (SLOTS * max(1, workers)) >> 20 << 20
    return [min(_LARGE_SLOT_BYTES, fitting) if workers > 1 else SMALL_SLOT_BYTES] * workers + [SMALL_SLOT_BYTES]


def ring_bytes(workers: int) -> int:
    """The RAM that a pool of cards pins for its rings. CPU workers pin nothing, and touch only small slots' worth."""
    return SLOTS * sum(slot_bytes(workers))


@dataclass(frozen=True)
class Wiring:
    """One process's pipes and shared `memory`, which is a file descriptor or, on Windows, a mapping's random name."""

    me: int
    memory: Any
    reads: dict[int, int]
    writes: dict[int, int]

    def map_rings(self) -> mmap.mmap:
        """Maps every process's ring, in worker order with the host's last."""
        size = ring_bytes(len(self.reads))
        if sys.platform == "win32":
            return map_named(self.memory, size)
        os.ftruncate(self.memory, size)
        rings = mmap.mmap(self.memory, size)
        os.close(self.memory)
        return rings

    def descriptors(self) -> list[int]:
        pipes = [*self.reads.values(), *self.writes.values()]
        return pipes if sys.platform == "win32" else [*pipes, self.memory]


def _memories(count: int) -> list[Any]:
    if sys.platform == "win32":
        return [f"sparsp-{secrets.token_hex(16)}"] * count
    # A memfd does not count against /dev/shm, which has only 64 MB in Docker.
    anonymous = hasattr(os, "memfd_create")
    with os.fdopen(os.memfd_create("sparsp"), "rb") if anonymous else tempfile.TemporaryFile() as file:
        return [os.dup(file.fileno()) for _ in range(count)]


def wire(workers: int, first: int = 0) -> dict[int, Wiring]:
    """Makes the wiring for the host and each worker from `first` on, with a pipe from every process to every other."""
    members = [*range(first, first + workers), HOST]
    ends = {me: Wiring(me, memory, {}, {}) for me, memory in zip(members, _memories(len(members)), strict=True)}
    for sender, reader in itertools.permutations(members, 2):
        ends[reader].reads[sender], ends[sender].writes[reader] = os.pipe()
    return ends


def export(wiring: Wiring) -> dict[str, Any]:
    """What a child started by `spawn` needs for `adopt`, as JSON values."""

    def inherited(descriptor: int) -> int:
        if sys.platform == "win32":
            return msvcrt.get_osfhandle(descriptor)
        return descriptor

    pipes = [[peer, inherited(wiring.reads[peer]), inherited(wiring.writes[peer])] for peer in wiring.reads]
    return {"me": wiring.me, "memory": wiring.memory, "pipes": pipes}


def spawn(command: Sequence[str], wiring: Wiring, environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    """Starts a child that inherits this wiring and no other. It is closed here, so the child's death closes it."""
    options: dict[str, Any] = {}
    if sys.platform == "win32":
        handles = [msvcrt.get_osfhandle(descriptor) for descriptor in wiring.descriptors()]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        options["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
        options["creationflags"] = subprocess.CREATE_NO_WINDOW
    else:
        options["pass_fds"] = wiring.descriptors()
        options["start_new_session"] = True  # Ctrl+C is for ComfyUI, whose exit ends its workers
    try:
        return subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
        )
    finally:
        for descriptor in wiring.descriptors():
            os.close(descriptor)


def adopt(exported: Mapping[str, Any]) -> Wiring:
    def opened(number: int, mode: int) -> int:
        if sys.platform == "win32":
            number = msvcrt.open_osfhandle(number, mode | os.O_BINARY)
        os.set_inheritable(number, False)  # a compiler that Triton starts must not hold a pipe open
        return number

    reads = {peer: opened(number, os.O_RDONLY) for peer, number, _ in exported["pipes"]}
    writes = {peer: opened(number, os.O_WRONLY) for peer, _, number in exported["pipes"]}
    return Wiring(exported["me"], exported["memory"], reads, writes)
