"""A worker's messages to and from other machines.

A header always goes through the routers, and so inside TLS. Its tensors follow it, unless the two workers have a
crossing: a gloo group of their own, which takes them straight from one to the other, encrypted.
"""

import collections
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsp_core.transport import copier
from sparsp_core.transport.mesh import Mesh
from sparsp_core.transport.message import DTYPES, Message, as_bytes
from sparsp_core.transport.router import FAR, unwrap, wrap
from sparsp_core.transport.wiring import HOST, Wiring

Transfer = TypeVar("Transfer")

PIECE_BYTES = 1 << 20  # which stays in the cache while it is sealed and sent
_IN_FLIGHT = 4  # pieces
_ARRIVAL = timedelta(seconds=15)  # of one piece. A header is sent only once its tensors are computed
_DEPARTURE = timedelta(minutes=10)  # the reader finds a stall, and may get the header late


def _pieces(parts: Iterable[Tensor]) -> Iterator[Tensor]:
    return (piece for part in parts if part.numel() for piece in as_bytes(part).split(PIECE_BYTES))


def _ahead(transfers: Iterator[Transfer]) -> Iterator[Transfer]:
    """Yields each transfer once the next few have begun, so that the link works while a piece is sealed or opened."""
    begun = collections.deque(itertools.islice(transfers, _IN_FLIGHT))
    while begun:
        yield begun.popleft()
        begun.extend(itertools.islice(transfers, 1))


class _Crossing:
    """A direct, encrypted link to a worker on another machine, with a thread for each direction.

    A card's copies go through RAM on that thread's stream, beside the compute.
    """

    def __init__(
        self, group: Any, key: bytes, me: int, peer: int, device: torch.device, fail: Callable[[Exception], None]
    ) -> None:
        from sparsp_core.transport.sealing import Sealer  # only a pool with other machines needs cryptography

        self._sealer, self._opener = Sealer(key, me, peer), Sealer(key, peer, me)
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
            sealed = (self._sealer.seal(piece.cpu()) for piece in pieces)
            for sending in _ahead(self._group.send([piece], self._other, 0) for piece in sealed):
                sending.wait(_DEPARTURE)

        self._outgoing.put(transmit)

    def receive(self, message: Message, specs: Sequence[Any], deliver: Callable[[Message], None]) -> None:
        def take() -> None:
            tensors, error = [torch.empty(shape, dtype=DTYPES[name]) for name, shape in specs], None
            rooms = ((piece, self._opener.room_for(piece)) for piece in _pieces(tensors))
            for receiving, piece, sealed in _ahead((self._group.recv([s], self._other, 0), p, s) for p, s in rooms):
                receiving.wait(_ARRIVAL)
                self._opener.open(sealed, piece)
            try:
                tensors = [tensor.to(self._device) for tensor in tensors]
            except RuntimeError as no_memory:
                tensors, error = [], no_memory.with_traceback(None)
            deliver(Message(message.sender, message.tag, message.body, tensors, error))

        self._incoming.put(take)


class MultiMachineMesh(Mesh):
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

    def cross(self, peer: int, group: Any, key: bytes) -> None:
        """Opens a direct link to a peer. Both workers must do this before either sends the other a tensor."""

        def fail(error: Exception) -> None:
            self.send([HOST], "cut", {"peer": peer, "cause": str(error).rpartition("] ")[2]})

        self._crossings[peer] = _Crossing(group, key, self.me, peer, self._device, fail)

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
            wrapped = wrap(self.me, [peer], tag, body, on_cpu) | {"specs": specs}
            self._crossings[peer].send(tensors, functools.partial(by_ring, [HOST], FAR, wrapped))

    def _open(self, message: Message) -> None:
        if message.tag != FAR:
            self._hand_over(message)
        elif (specs := message.body.get("specs")) is None:
            self._hand_over(unwrap(message))
        else:
            self._crossings[message.body["from"]].receive(unwrap(message), specs, self._hand_over)
