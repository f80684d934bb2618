"""The few bytes that a pool's processes tell each other through their pipes."""

import contextlib
import enum
import os
import struct
import threading

from sparsp_core.transport.wiring import Wiring

_NOTE = struct.Struct("<BBI")


class Kind(enum.IntEnum):
    """A note is a kind and two numbers."""

    FILLED = enum.auto()  # a slot of the sender's ring, and the bytes used
    READ = enum.auto()  # a slot of the reader's ring
    ALIVE = enum.auto()
    # Turns on torch.distributed. Each has the transfer's other end, and whether its tensors are still wanted.
    ASK = enum.auto()
    SEND = enum.auto()
    RECEIVE = enum.auto()


class Notes:
    def __init__(self, wiring: Wiring) -> None:
        self.heard = dict.fromkeys(wiring.reads, 0)  # notes so far from each peer
        self._reads, self._writes = wiring.reads, dict(wiring.writes)
        self._locks = {peer: threading.Lock() for peer in wiring.writes}  # so that no write meets a closed pipe

    def write(self, peer: int, kind: Kind, first: int = 0, second: int = 0) -> None:
        # A thread of the peer's reads each pipe all the time, so this does not block.
        with self._locks[peer], contextlib.suppress(OSError):  # our own reading thread reports the peer's death
            if peer in self._writes:
                os.write(self._writes[peer], _NOTE.pack(kind, first, second))

    def read(self, peer: int) -> tuple[Kind, int, int]:
        if len(note := os.read(self._reads[peer], _NOTE.size)) < _NOTE.size:
            raise EOFError
        self.heard[peer] += 1
        kind, first, second = _NOTE.unpack(note)
        return Kind(kind), first, second

    def hang_up(self, peer: int) -> None:
        with self._locks[peer]:
            if peer in self._writes:
                os.close(self._writes.pop(peer))

    def stop_reading(self, peer: int) -> None:
        os.close(self._reads[peer])
