"""Carries messages between ComfyUI and one other machine, over a socket in each direction, each with a heartbeat."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsp_core.remote.tls import TlsSocket
from sparsp_core.transport import copier
from sparsp_core.transport.message import Header, Message, as_bytes
from sparsp_core.transport.wiring import HOST

_BEAT_SECONDS = 0.5


class Channel:
    """A two-way message channel. Its own threads call `deliver` with each message, and `lose` with why it ended."""

    def __init__(self, reading: TlsSocket, writing: TlsSocket, patience: float) -> None:
        self._reading, self._writing, self._patience = reading, writing, patience
        self._outbox: queue.SimpleQueue[tuple[Header, Sequence[Tensor], torch.cuda.Event | None]] = queue.SimpleQueue()

    def start(self, deliver: Callable[[Message], None], lose: Callable[[str], None]) -> None:
        def run(sock: TlsSocket, step: Callable[[], None]) -> None:
            with contextlib.closing(sock):
                try:
                    sock.wait_at_most(self._patience)
                    while True:
                        step()
                except TimeoutError:
                    lose(f"gave no sign of life for {self._patience:g} s")
                except Exception as error:
                    lose(f"went away ({getattr(error, 'strerror', None) or error})")
                self.close()

        for task in (self._reading, lambda: self._receive(deliver)), (self._writing, self._send):
            threading.Thread(target=run, args=task, name="sparsp-channel", daemon=True).start()

    def send(self, tag: str, body: dict[str, Any], tensors: Sequence[Tensor] = ()) -> None:
        """Queues a message and returns at once. The tensors must not be changed afterwards."""
        parts = [as_bytes(tensor) for tensor in tensors if tensor.numel()]
        header = Header(tag, body, [(tensor.dtype, tuple(tensor.shape)) for tensor in tensors])
        self._outbox.put((header, parts, copier.mark_ready(parts)))

    def close(self) -> None:
        self._reading.cut()
        self._writing.cut()

    def _send(self) -> None:
        try:
            header, parts, ready = self._outbox.get(timeout=_BEAT_SECONDS)
        except queue.Empty:
            self._writing.beat()
            return
        if ready:
            ready.synchronize()
        self._writing.write(header.encode())
        for part in parts:
            self._writing.send_bytes(part.cpu().numpy())

    def _receive(self, deliver: Callable[[Message], None]) -> None:
        if frame := self._reading.read():
            header = Header.decode(frame)
            tensors = [torch.empty(shape, dtype=dtype) for dtype, shape in header.specs]
            for tensor in tensors:
                self._reading.fill(as_bytes(tensor).numpy())
            deliver(Message(HOST, header.tag, header.body, tensors))
