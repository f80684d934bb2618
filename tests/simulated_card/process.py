"""This process's place on the simulated machine: the cards that it sees, its counters, and the faults that it logs."""

import fcntl
import os
import sys
import threading
import traceback
from pathlib import Path

from tests.simulated_card import machine

MACHINE = machine.current()
LOCK = threading.RLock()
_ROOT = f"{Path(__file__).resolve().parents[2]}{os.sep}"
_OWN = f"{Path(__file__).resolve().parent}{os.sep}"
_MASK = os.environ.get("CUDA_VISIBLE_DEVICES")


def visible():
    """The machine's numbers of this process's cards. Only the first can hold tensors."""
    return [int(number) for number in _MASK.split(",")] if _MASK else list(range(len(MACHINE.cards)))


CARD = MACHINE.cards[visible()[0]]
USAGES = list(CARD.processes)
usage = None


def attach():
    global usage
    with (MACHINE.folder / "cards").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        CARD.forget_dead_processes()
        usage = next(each for each in USAGES if not each.pid)
        usage.pid = os.getpid()


def stack():
    """The file, line and function of each frame outside the simulation, innermost first. Our paths are relative."""
    frames = ((f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_stack(sys._getframe()))
    return [(file.removeprefix(_ROOT), *rest) for file, *rest in frames if not file.startswith(_OWN)]


def fault(text):
    frames = stack()
    shown = frames[:1] + [frame for frame in frames[1:] if frame[0].startswith(("sparsp_core", "tests"))][:3]
    with MACHINE.fault_log.open("a") as log:
        print(text, "at", " < ".join(f"{file}:{line}" for file, line, _ in shown), file=log)
