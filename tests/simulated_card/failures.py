"""Allocations that fail on purpose, one after another, as in SQLite's tests.

A test sets a card's `failing`, and the next allocation there that has not had its turn yet fails, in whichever process
and thread. Allocations with the same call stack meet the same handlers, so they share one turn.
"""

import enum
import hashlib
import threading

from tests.simulated_card import process
from tests.simulated_card.process import CARD, MACHINE


class Failing(enum.IntEnum):
    """The card goes back to NONE once an allocation has failed."""

    NONE = 0
    BY_OWN_CALLS = 1  # only the pack's frames and the innermost one tell two stacks apart
    BY_ALL_CALLS = 2


_had_their_turn = set()


def due():
    """Whether the allocation that is being made should fail. The machine's log gets a line for each that does."""
    if not CARD.failing:
        return False
    frames = [frame for frame in process.stack() if not frame[0].startswith("tests")]
    own = [f"{file}:{line}" for file, line in frames if file.startswith("sparsp_core")]
    site = hashlib.sha256(repr(frames if CARD.failing == Failing.BY_ALL_CALLS else own).encode()).hexdigest()[:16]
    if not own or site in _had_their_turn:
        return False
    _had_their_turn.add(site)
    if site in MACHINE.failure_log.read_text():  # in another process
        return False
    for card in MACHINE.cards:
        card.failing = Failing.NONE
    with MACHINE.failure_log.open("a") as log:
        print(site, threading.current_thread().name, "{}:{}".format(*frames[0]), *own, file=log)
    return True
