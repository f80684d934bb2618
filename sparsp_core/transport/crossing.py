"""A worker's messages to and from other machines.

A header always goes through the hubs, and so inside TLS. Its tensors follow it there, unless the two workers have a
crossing: a gloo group of their own, which takes them straight from one to the other.
"""

import functools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from sparsp_core.transport import copier
from sparsp_core.transport.envelopes import FAR, unwrap, wrap
from sparsp_core.transport.mesh import Mesh
from sparsp_core.transport.message import DTYPES, Message, as_bytes
from sparsp_core.transport.wiring import HOST, Wiring

_PIECE_BYTES = 4 << 20
_ARRIVAL = timedelta(seconds=15)  # of one piece. A header is sent only once its tensors are computed
_DEPARTURE = timedelta(minutes=10)  # the reader finds a stall, and may get the header late


def _pieces(parts: Iterable[Tensor]) -> Iterator[Tensor]:
    return (piece for part in parts if part.numel() for piece in as_bytes(part).split(_PIECE_BYTES))


class _Crossing:
    """A thread for each direction. A card's copies go through RAM on that thread's stream, beside the compute."""

    def __init__(self, group: Any, device: torch.device, fail: Callable[[Exception], None]) -> None:
        self._group, self._other, self._device, self._fail = group, 1 - group.rank(), device, fail
        self._outgoing: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        for tasks in self._outgoing, self._incoming:
            threading.Thread(target=self._do_all, args=(tasks,), name="sparsp-crossing", daemon=True).start()

    def _do_all(self, tasks: "queue.SimpleQueue[Callable[[], None]]") -> None:
        try:
            if stream := copier.side_stream(self._device):
                stream.enter()
            while True:
                tasks.get()()
        except Exception as error:
            self._fail(error)

    def send(self, tensors: Sequence[Tensor], announce: Callable[[], None]) -> None:
        pieces = list(_pieces(tensors))
        ready = copier.mark_ready(pieces)

        def transmit() -> None:
            if ready:
                ready.synchronize()
            announce()
            for piece in pieces:
                self._group.send([piece.cpu()], self._other, 0).wait(_DEPARTURE)

        self._outgoing.put(transmit)

    def receive(self, message: Message, specs: Sequence[Any], deliver: Callable[[Message], None]) -> None:
        def take() -> None:
            tensors, error = [torch.empty(shape, dtype=DTYPES[name]) for name, shape in specs], None
            for piece in _pieces(tensors):
                self._group.recv([piece], self._other, 0).wait(_ARRIVAL)
            try:
                tensors = [tensor.to(self._device) for tensor in tensors]
            except RuntimeError as no_memory:
                tensors, error = [], no_memory.with_traceback(None)
            deliver(Message(message.sender, message.tag, message.body, tensors, error))

        self._incoming.put(take)


class WideMesh(Mesh):
    """A worker's mesh, in which readers may also be on other machines."""

    def __init__(
        self,
        wiring: Wiring,
        device: torch.device,
        deliver: Callable[[Message], None],
        lose: Callable[[int, Exception], None],
        *,
        pin: bool = True,
    ) -> None:
        self._hand_over, self._crossings = deliver, dict[int, _Crossing]()
        super().__init__(wiring, device, self._open, lose, pin=pin)

    def cross(self, peer: int, group: Any) -> None:
        """Both workers must do this before either sends the other a tensor."""

        def fail(error: Exception) -> None:
            self.send([HOST], "cut", {"peer": peer, "cause": str(error).rpartition("] ")[2]})

        self._crossings[peer] = _Crossing(group, self._device, fail)

    def send(
        self,
        readers: Iterable[int],
        tag: str,
        body: dict[str, Any] | None = None,
        tensors: Sequence[Tensor] = (),
        *,
        on_cpu: bool = False,
    ) -> None:
        peers, by_ring = set(readers), super().send
        by_ring(peers & self.heard.keys(), tag, body, tensors, on_cpu=on_cpu)
        if relayed := peers - self.heard.keys() - self._crossings.keys():
            by_ring([HOST], FAR, wrap(self.me, relayed, tag, body, on_cpu), tensors)
        for peer in peers & self._crossings.keys():
            specs = [(str(tensor.dtype), tensor.shape) for tensor in tensors]
            envelope = wrap(self.me, [peer], tag, body, on_cpu) | {"specs": specs}
            self._crossings[peer].send(tensors, functools.partial(by_ring, [HOST], FAR, envelope))

    def _open(self, message: Message) -> None:
        if message.tag != FAR:
            self._hand_over(message)
        elif (specs := message.body.get("specs")) is None:
            self._hand_over(unwrap(message))
        else:
            self._crossings[message.body["from"]].receive(unwrap(message), specs, self._hand_over)
