"""Bytes through a ring of slots in shared memory. A message starts a slot, and fills as many as it needs."""

import contextlib
import enum
import functools
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsp_core.transport import copier
from sparsp_core.transport.copier import Copier
from sparsp_core.transport.wiring import HOST, SLOTS, SMALL_SLOT_BYTES, Wiring, slot_bytes

_NOTE = struct.Struct("<BBI")


class Kind(enum.IntEnum):
    """The kinds of note. Each note also has two numbers."""

    FILLED = enum.auto()  # a slot of the sender's ring, and the bytes used
    READ = enum.auto()  # a slot of the reader's ring
    ALIVE = enum.auto()
    # Turns on torch.distributed. Each has the transfer's other end, and whether its tensors are still wanted.
    ASK = enum.auto()
    SEND = enum.auto()
    RECEIVE = enum.auto()


class Notes:
    """The pipes to each peer, which carry only notes: small control messages of a fixed size."""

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


@dataclass(frozen=True)
class Slot:
    """One slot of a ring, as two views of the same memory: `raw` for headers, and `data` for tensors."""

    raw: memoryview
    data: Tensor


def map_slots(wiring: Wiring, pin: bool) -> dict[int, list[Slot]]:
    """Maps the shared memory, and returns the slots of each process's ring."""
    workers, raw = len(wiring.reads), memoryview(wiring.map_rings())
    with torch.inference_mode(False):  # other threads write to it, and that mode is per thread
        data = torch.frombuffer(raw, dtype=torch.uint8)
        if pin:
            copier.pin(data)
        rings, start = {}, 0
        for member, size in zip([*sorted({wiring.me, *wiring.reads} - {HOST}), HOST], slot_bytes(workers), strict=True):
            starts = range(start, start + SLOTS * size, size)
            rings[member], start = [Slot(raw[at : at + size], data[at : at + size]) for at in starts], starts.stop
    return rings


class Writer:
    """Writes a process's own ring. A slot is announced when its copies are done, and is free once all have read it."""

    def __init__(self, me: int, slots: list[Slot], notes: Notes, downloads: Copier, on_card: bool) -> None:
        self._me, self._slots, self._notes, self._downloads = me, slots, notes, downloads
        # A card needs long copies to be fast. A CPU is faster with what fits its cache, and leaves the rest untouched.
        self._capacity = len(slots[0].raw) if on_card else SMALL_SLOT_BYTES
        self._users: list[set[int]] = [set() for _ in slots]
        self._gone: set[int] = set()
        self._changed = threading.Condition()

    def write(self, readers: set[int], opening: bytes, parts: Sequence[Tensor], ready: torch.cuda.Event | None) -> None:
        """Writes one message. If any part is on the card, `ready` is the event after which the parts may be read."""
        self._downloads.follow(ready)
        rest: list[bytes | Tensor] = [*reversed(parts), opening]
        while rest:
            index, used = self._reserve(readers), 0
            slot = self._slots[index]
            while rest and used < self._capacity:
                part = rest.pop()
                count = min(len(part), self._capacity - used)
                if isinstance(part, bytes):
                    slot.raw[used : used + count] = part[:count]
                else:
                    self._downloads.copy(slot.data[used : used + count], part[:count])
                used += count
                if count < len(part):
                    rest.append(part[count:])
            self._downloads.then(functools.partial(self._announce, readers, index, used, parts), wait=ready is not None)

    def _reserve(self, readers: set[int]) -> int:
        with self._changed:
            self._changed.wait_for(lambda: not all(self._users))
            index = self._users.index(set())
            self._users[index] = {self._me, *readers - self._gone}  # a copy under way outlasts readers that leave
        return index

    def _announce(self, readers: set[int], index: int, used: int, _sources: Sequence[Tensor]) -> None:
        """Tells the readers of a filled slot. It holds `_sources` so that their memory is not reused mid-copy."""
        for reader in readers:
            self._notes.write(reader, Kind.FILLED, index, used)
        self.release(self._me, index)

    def release(self, user: int, index: int) -> None:
        with self._changed:
            self._users[index].discard(user)
            if not self._users[index]:
                self._changed.notify()

    def forget(self, reader: int) -> None:
        with self._changed:
            self._gone.add(reader)
            for index in range(len(self._slots)):
                self.release(reader, index)


class Reader:
    """Reads one peer's ring. `next_filled` waits for a slot and its bytes used, and `release` gives a slot back."""

    def __init__(
        self,
        slots: list[Slot],
        next_filled: Callable[[], tuple[int, int]],
        release: Callable[[int], None],
        uploads: Copier,
    ) -> None:
        self._slots, self._next_filled, self._release, self._uploads = slots, next_filled, release, uploads
        self._index = self._at = self._used = 0
        self._copying = False  # from the current slot

    def _spans(self, count: int) -> Iterator[tuple[Slot, slice]]:
        while count:
            if self._at == self._used:
                (self._index, self._used), self._at, self._copying = self._next_filled(), 0, False
            start, self._at = self._at, min(self._at + count, self._used)
            count -= self._at - start
            yield self._slots[self._index], slice(start, self._at)
            if self._at == self._used:
                self._uploads.then(functools.partial(self._release, self._index), wait=self._copying)

    def take(self, count: int) -> bytes:
        return b"".join(bytes(slot.raw[span]) for slot, span in self._spans(count))

    def fill(self, target: Tensor) -> None:
        done = 0
        for slot, span in self._spans(len(target)):
            source = slot.data[span]
            self._copying |= self._uploads.copy(target[done : done + len(source)], source)
            done += len(source)

    def skip(self, count: int) -> None:
        for _ in self._spans(count):
            pass
