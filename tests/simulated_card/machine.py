"""A machine's simulated cards. They lie in a file that every process maps, so a test can change them under a pool."""

import contextlib
import ctypes
import functools
import mmap
import os
from pathlib import Path
from typing import Any, NamedTuple

import psutil

VARIABLE = "SPARSP_SIMULATED_CARDS"  # the machine's folder
_MOST_CARDS, _MOST_PROCESSES = 8, 24


class Model(NamedTuple):
    capability: tuple[int, int]
    gigabytes: int
    flops: float


MODELS = {
    "2080 Ti": Model((7, 5), 11, 54e12),
    "3060": Model((8, 6), 12, 25.5e12),
    "4090": Model((8, 9), 24, 165e12),
    "5090": Model((12, 0), 32, 210e12),
}


class Usage(ctypes.Structure):
    """What one process holds on a card, and what it has made the card do."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "pid",
            "held_bytes",
            "peak_bytes",
            "pinned_bytes",
            "launches",
            "waits",
            "default_stream_upload_bytes",  # the compute waits for these
            "unpinned_download_bytes",
        )
    )


class Card(ctypes.Structure):
    _fields_ = (
        ("model", ctypes.c_char * 16),
        ("total_bytes", ctypes.c_int64),
        ("unseen_bytes", ctypes.c_int64),  # they are reported as free, but cannot be had
        ("upload_rate", ctypes.c_double),  # bytes per second from RAM; at 0, as fast as the CPU copies
        ("runtime_error", ctypes.c_bool),  # whether running out raises the CUDA runtime's error, not the allocator's
        ("failing", ctypes.c_char * 128),  # see failures.py
        ("processes", Usage * _MOST_PROCESSES),
    )

    @property
    def name(self) -> str:
        return f"NVIDIA GeForce RTX {self.model.decode()}"

    @property
    def facts(self) -> Model:
        return MODELS[self.model.decode()]

    def forget_dead_processes(self) -> None:
        for usage in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if not usage.pid or psutil.Process(usage.pid).status() != psutil.STATUS_ZOMBIE:
                    continue
            ctypes.memset(ctypes.addressof(usage), 0, ctypes.sizeof(usage))

    def free_bytes(self) -> int:
        self.forget_dead_processes()
        return max(0, self.total_bytes - sum(usage.held_bytes for usage in self.processes))


class Machine:
    """Making one opens the machine in `folder`, which has no cards until `fit` is called."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.fault_log, self.failure_log = folder, folder / "faults", folder / "failures"
        with (folder / "cards").open("a+b") as file:
            file.truncate(ctypes.sizeof(Card) * _MOST_CARDS)
            self._slots: Any = (Card * _MOST_CARDS).from_buffer(mmap.mmap(file.fileno(), 0))
        for log in (self.fault_log, self.failure_log):
            log.touch()

    def fit(self, *models: str) -> "Machine":
        """Give it these cards, in their usual state."""
        for card, model in zip(self._slots, [*models, *[""] * _MOST_CARDS], strict=False):
            card.model, card.total_bytes = model.encode(), MODELS[model].gigabytes << 30 if model else 0
            card.unseen_bytes = card.upload_rate = card.runtime_error = 0
            card.failing = b""
        return self

    @property
    def cards(self) -> list[Card]:
        return [card for card in self._slots if card.model]

    def usage(self, pid: int) -> Usage:
        return next(usage for card in self._slots for usage in card.processes if usage.pid == pid)

    def environment(self) -> dict[str, str]:
        """The variables that give a Python process these cards, and its children too."""
        paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        return {VARIABLE: str(self.folder), "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def take_faults(self) -> list[str]:
        """The faults that any process has logged since the last call."""
        faults = self.fault_log.read_text().splitlines()
        self.fault_log.write_text("")
        return list(dict.fromkeys(faults))


@functools.cache
def current() -> Machine:
    """The machine whose cards this process has."""
    return Machine(Path(os.environ[VARIABLE]))
