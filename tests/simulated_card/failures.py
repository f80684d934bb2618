"""Allocations that fail on purpose, one after another, as in SQLite's tests.

A test sets the cards' `failing`, and the next allocation that has not had its turn yet fails, in whichever process and
thread. That clears `failing`. Allocations meet the same handlers, and so share one turn, if they come from one line of
the pack through the same functions of it, and through the same lines of the files that match `failing`, a regex.
"""

import hashlib
import re
import threading

from tests.simulated_card import process
from tests.simulated_card.process import CARD, MACHINE

_had_their_turn = set()


def due():
    """Whether the allocation that is being made should fail. The machine's log gets a line for each that does."""
    if not (files := CARD.failing.decode()):
        return False
    frames = [frame for frame in process.stack() if not frame[0].startswith("tests")]
    own, others = [f for f in frames if f[0].startswith("sparsp_core")], [f for f in frames if re.search(files, f[0])]
    site = hashlib.sha256(repr([own[:1], [function for *_, function in own], others]).encode()).hexdigest()[:16]
    if not own or site in _had_their_turn:
        return False
    _had_their_turn.add(site)
    if site in MACHINE.failure_log.read_text():  # in another process
        return False
    for card in MACHINE.cards:
        card.failing = b""
    with MACHINE.failure_log.open("a") as log:
        print(site, threading.current_thread().name, *(f"{file}:{line}" for file, line, _ in others + own), file=log)
    return True
