"""Messages between any of a pool's processes, through rings in shared memory.

Each process writes to one ring of fixed slots, which any of the others may read, so one upload serves
several readers. Pipes carry only notes: a slot is filled, a slot is read, I am alive. A thread sends and a
thread for each peer receives. Receivers always drain, so a sender that waits for a slot cannot deadlock.
"""

import contextlib
import os
import queue
import struct
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch

from sparsp_core.transport import copier
from sparsp_core.transport.message import MAX_HEADER_BYTES, Header, Message, ProtocolError, as_bytes
from sparsp_core.transport.wiring import SLOTS, Wiring
from sparsp_core.transport.wiring import SMALL_SLOT_BYTES as SLOT_BYTES

_NOTE = struct.Struct("<BBI")  # kind, slot, bytes used
_FILLED, _READ, _ALIVE = range(3)
_LENGTH = struct.Struct("<I")


class Carrier(Protocol):
    """Another way to move the bytes of tensors to and from one peer."""

    def send(self, data: torch.Tensor) -> None: ...

    def receive(self, data: torch.Tensor) -> None: ...


class Mesh:
    """`deliver` gets each message, and `lose` each peer that is gone and why, both on a receiving thread."""

    def __init__(
        self,
        wiring: Wiring,
        device: torch.device,
        deliver: Callable[[Message], None],
        lose: Callable[[int, Exception], None],
        *,
        pin: bool = True,
    ) -> None:
        self.me = wiring.me
        self.carriers: dict[int, Carrier] = {}
        self.bytes_per_second: float | None = None  # a throttle, with which benchmarks emulate a slow link
        self.heard = dict.fromkeys(wiring.reads, 0)  # notes so far from each peer
        self._wiring, self._device, self._deliver, self._lose = wiring, device, deliver, lose
        with torch.inference_mode(False):  # the threads below write to it, and that mode is per thread
            self._rings = torch.frombuffer(wiring.map_rings(), dtype=torch.uint8)
            self._rings = self._rings[: (len(wiring.reads) + 1) * SLOTS * SLOT_BYTES].view(-1, SLOTS, SLOT_BYTES)
        if pin and device.type == "cuda":
            copier.pin(self._rings)
        self._writes = dict(wiring.writes)
        self._unread: list[set[int]] = [set() for _ in range(SLOTS)]
        self._changed = threading.Condition()  # guards _writes and _unread
        self._outbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._link_free_at = 0.0
        self._threads = [threading.Thread(target=self._send_all, name="sparsp-send", daemon=True)]
        self._threads += [
            threading.Thread(target=self._receive_all, args=(peer,), name="sparsp-receive", daemon=True)
            for peer in wiring.reads
        ]
        for thread in self._threads:
            thread.start()

    def send(
        self,
        readers: Iterable[int],
        tag: str,
        body: dict[str, Any] | None = None,
        tensors: Sequence[torch.Tensor] = (),
        *,
        on_cpu: bool = False,
    ) -> None:
        """Queue a message and return at once. The tensors must not be changed afterwards."""
        peers = set(readers)
        direct = not on_cpu and peers <= self.carriers.keys()
        header = Header(tag, body or {}, [(t.dtype, tuple(t.shape)) for t in tensors], on_cpu, direct).encode()
        opening = torch.frombuffer(bytearray(_LENGTH.pack(len(header)) + header), dtype=torch.uint8)
        parts = [as_bytes(tensor) for tensor in tensors if tensor.numel()]
        ready = copier.mark_ready(parts)
        queued_at = time.perf_counter()

        def transmit() -> None:
            if ready is not None:
                ready.synchronize()
            self._link_free_at = max(self._link_free_at, queued_at)
            self._write(peers, [opening] if direct else [opening, *parts])
            for peer in sorted(peers) if direct else ():
                for part in parts:
                    self.carriers[peer].send(part)

        if peers:
            self._outbox.put(transmit)

    def beat(self, peer: int) -> None:
        """Show a peer that this process is alive, even while its ring is full."""
        self._note(peer, _ALIVE)

    def close(self) -> None:
        """Hang up. The peers see it, and the receiving threads end when they hang up too."""
        for peer in list(self._writes):
            self._hang_up(peer)
        self._outbox.put(None)

    def join(self, timeout: float) -> None:
        for thread in self._threads:
            thread.join(timeout)

    def _hang_up(self, peer: int) -> None:
        with self._changed:
            if peer in self._writes:
                os.close(self._writes.pop(peer))
            for readers in self._unread:
                readers.discard(peer)
            self._changed.notify_all()

    def _note(self, peer: int, kind: int, slot: int = 0, used: int = 0) -> None:
        # A pipe never holds more notes than two rings have slots, so this does not block.
        with self._changed, contextlib.suppress(OSError):  # the peer's receiving thread reports its death
            if peer in self._writes:
                os.write(self._writes[peer], _NOTE.pack(kind, slot, used))

    def _send_all(self) -> None:
        try:
            copier.use_side_stream(self._device)
            while (transmit := self._outbox.get()) is not None:
                transmit()
                del transmit  # it holds the tensors
        except Exception as error:
            self._lose(self.me, error)

    def _write(self, readers: set[int], parts: list[torch.Tensor]) -> None:
        parts.reverse()
        while parts:
            with self._changed:
                self._changed.wait_for(lambda: not all(self._unread))
                slot = self._unread.index(set())
            used = 0
            while parts and used < SLOT_BYTES:
                part = parts.pop()
                count = min(len(part), SLOT_BYTES - used)
                self._rings[self.me, slot, used : used + count].copy_(part[:count])
                used += count
                if count < len(part):
                    parts.append(part[count:])
            if self.bytes_per_second:
                self._link_free_at += used / self.bytes_per_second
                time.sleep(max(0.0, self._link_free_at - time.perf_counter()))
            with self._changed:
                self._unread[slot] = readers & self._writes.keys()
                for reader in readers:
                    self._note(reader, _FILLED, slot, used)

    def _next_slot(self, peer: int) -> tuple[int, torch.Tensor]:
        """Serve the peer's notes until one announces a filled slot."""
        while len(note := os.read(self._wiring.reads[peer], _NOTE.size)) == _NOTE.size:
            kind, slot, used = _NOTE.unpack(note)
            self.heard[peer] += 1
            if kind == _FILLED:
                return slot, self._rings[peer, slot, :used]
            if kind == _READ:
                with self._changed:
                    self._unread[slot].discard(peer)
                    self._changed.notify_all()
        raise EOFError

    def _receive_all(self, peer: int) -> None:
        slot, rest = 0, self._rings[peer, 0, :0]

        def fill(target: torch.Tensor) -> None:
            nonlocal slot, rest
            while len(target):
                if not len(rest):
                    slot, rest = self._next_slot(peer)
                count = min(len(target), len(rest))
                target[:count].copy_(rest[:count])
                target, rest = target[count:], rest[count:]
                if not len(rest):
                    self._note(peer, _READ, slot)

        try:
            copier.use_side_stream(self._device)
            while True:
                self._deliver(self._read(peer, fill))
        except Exception as error:
            self._lose(peer, error)
        finally:
            self._hang_up(peer)
            os.close(self._wiring.reads[peer])

    def _read(self, peer: int, fill: Callable[[torch.Tensor], None]) -> Message:
        def take(count: int) -> bytes:
            data = bytearray(count)
            fill(torch.frombuffer(data, dtype=torch.uint8))
            return bytes(data)

        (length,) = _LENGTH.unpack(take(_LENGTH.size))
        if not 0 < length <= MAX_HEADER_BYTES:
            raise ProtocolError(f"a header of {length} bytes")
        header = Header.decode(take(length))
        device = "cpu" if header.on_cpu else self._device
        tensors = [torch.empty(shape, dtype=dtype, device=device) for dtype, shape in header.specs]
        for tensor in tensors:
            if tensor.numel():
                (self.carriers[peer].receive if header.direct else fill)(as_bytes(tensor))
        return Message(peer, header.tag, header.body, tensors)
