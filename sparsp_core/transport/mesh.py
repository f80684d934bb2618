"""Messages between any of a pool's processes, through rings in shared memory.

Each process writes to one ring of fixed slots, which any of the others may read, so one copy off a card serves
several readers. Pipes carry only notes: a slot is filled, a slot is read, I am alive. A thread sends and a
thread for each peer receives. Receivers always drain, so a sender that waits for a slot cannot deadlock.
"""

import functools
import logging
import math
import queue
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from sparsp_core.transport import copier, ring
from sparsp_core.transport.message import MAX_HEADER_BYTES, Header, Message, ProtocolError, as_bytes
from sparsp_core.transport.ring import Kind, Notes
from sparsp_core.transport.turns import Carrier, Turns
from sparsp_core.transport.wiring import HOST, Wiring

_LENGTH = struct.Struct("<I")
_ALIGNMENT = 256  # of the bytes after a header, as a card's own allocations have it


def _opening(header: Header) -> bytes:
    text = header.encode()
    text += b" " * (-(_LENGTH.size + len(text)) % _ALIGNMENT)
    return _LENGTH.pack(len(text)) + text


class Mesh:
    """One process's connections to the others on its machine.

    `deliver` gets each message, and `lose` each peer that is gone and why, both on the mesh's own threads.
    """

    def __init__(
        self,
        wiring: Wiring,
        device: torch.device,
        deliver: Callable[[Message], None],
        lose: Callable[[int, Exception], None],
        *,
        pin: bool = True,
    ) -> None:
        self.me, self._device, self._deliver, self._lose = wiring.me, device, deliver, lose
        self._notes, on_card = Notes(wiring), device.type == "cuda"
        self.heard = self._notes.heard
        self._rings = ring.map_slots(wiring, pin and on_card)
        # A card has a copy engine for each direction, so each has its own stream.
        self._downloads, self._uploads = copier.Copier(device, self._fail), copier.Copier(device, self._fail)
        self._writer = ring.Writer(self.me, self._rings[self.me], self._notes, self._downloads, on_card)
        self._turns: Turns | None = None
        self._outbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=self._send_all, name="sparsp-send", daemon=True)]
        self._threads += [
            threading.Thread(target=self._receive_all, args=(peer,), name="sparsp-receive", daemon=True)
            for peer in wiring.reads
        ]
        for thread in self._threads:
            thread.start()

    def carry_by(self, carrier: Carrier | None) -> None:
        """Sends tensors between workers by `carrier`, or by the rings if None. All must change while none sends."""
        if self._turns:
            self._turns.close()
        self._turns = Turns(self.me, carrier, self._notes, self._device, self._fail) if carrier else None

    def send(
        self,
        readers: Iterable[int],
        tag: str,
        body: dict[str, Any] | None = None,
        tensors: Sequence[torch.Tensor] = (),
        *,
        on_cpu: bool = False,
    ) -> None:
        """Queues a message and returns at once. The tensors must not be changed afterwards."""
        if not (peers := set(readers)):
            return
        turns = None if on_cpu or HOST in peers else self._turns
        opening = _opening(Header(tag, body or {}, [(t.dtype, tuple(t.shape)) for t in tensors], on_cpu, bool(turns)))
        parts = [as_bytes(tensor) for tensor in tensors if tensor.numel()]
        ready = copier.mark_ready(parts)

        def transmit() -> None:
            if turns:
                turns.offer(peers, parts)
            self._writer.write(peers, opening, () if turns else parts, ready)

        self._outbox.put(transmit)

    def beat(self, peer: int) -> None:
        """Shows a peer that this process is alive, even while its ring is full."""
        self._notes.write(peer, Kind.ALIVE)

    def close(self) -> None:
        """Hangs up on every peer. The receiving threads end when the peers see it and hang up too."""
        for peer in self.heard:
            self._hang_up(peer)
        self._outbox.put(None)
        self._downloads.close()
        self._uploads.close()
        self.carry_by(None)

    def join(self, timeout: float) -> None:
        for thread in self._threads:
            thread.join(timeout)

    def _hang_up(self, peer: int) -> None:
        self._notes.hang_up(peer)
        self._writer.forget(peer)

    def _fail(self, error: Exception) -> None:
        """Logs an error and closes the mesh. A broken message leaves its readers out of step, so none can be told."""
        logging.error("SparSP: the link failed.", exc_info=error)
        self.close()
        self._lose(self.me, error)

    def _send_all(self) -> None:
        try:
            self._downloads.enter()
            while (transmit := self._outbox.get()) is not None:
                transmit()
                del transmit  # it holds the tensors
        except Exception as error:
            self._fail(error)

    def _next_filled(self, peer: int) -> tuple[int, int]:
        """Serves the peer's notes until one announces a filled slot."""
        while True:
            kind, first, second = self._notes.read(peer)
            if kind == Kind.FILLED:
                return first, second
            if kind == Kind.READ:
                self._writer.release(peer, first)
            elif kind != Kind.ALIVE and self._turns:
                self._turns.hear(peer, kind, first, second)

    def _receive_all(self, peer: int) -> None:
        release = functools.partial(self._notes.write, peer, Kind.READ)
        reader = ring.Reader(self._rings[peer], functools.partial(self._next_filled, peer), release, self._uploads)
        try:
            self._uploads.enter()
            while True:
                self._receive(peer, reader)
        except Exception as error:
            self._lose(peer, error)
        finally:
            self._hang_up(peer)
            self._notes.stop_reading(peer)

    def _receive(self, peer: int, reader: ring.Reader) -> None:
        (length,) = _LENGTH.unpack(reader.take(_LENGTH.size))
        if not 0 < length <= MAX_HEADER_BYTES:
            raise ProtocolError(f"a header of {length} bytes")
        header = Header.decode(reader.take(length))
        message = self._allocate(peer, header)
        parts = [as_bytes(tensor) for tensor in message.tensors if tensor.numel()]
        deliver = functools.partial(self._deliver, message)
        if header.direct:
            if not self._turns:
                raise ProtocolError("a message whose tensors come by a way that is not open")
            self._turns.expect(peer, parts, deliver)
            return
        if message.error:
            reader.skip(sum(math.prod(shape) * dtype.itemsize for dtype, shape in header.specs))
        for part in parts:
            reader.fill(part)
        self._uploads.then(deliver, wait=False)  # it follows the last slot's release, which waited

    def _allocate(self, peer: int, header: Header) -> Message:
        device = "cpu" if header.on_cpu else self._device
        try:
            tensors = [torch.empty(shape, dtype=dtype, device=device) for dtype, shape in header.specs]
        except (RuntimeError, MemoryError) as error:  # PyTorch's allocators each raise their own kind of the first
            return Message(peer, header.tag, header.body, error=error.with_traceback(None))
        return Message(peer, header.tag, header.body, tensors)
