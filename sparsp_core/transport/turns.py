"""Transfers over torch.distributed, in an order that cannot deadlock.

A send there blocks until its receive is under way, and NCCL is safe only if all processes keep one order. So a reader
that knows of a message asks the first worker for a turn, and that worker tells both ends. Each end has one thread,
which takes its turns as they were given. The earliest unfinished transfer is then always the next one at both its ends.
"""

import functools
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from sparsp_core.transport import copier
from sparsp_core.transport.ring import Kind, Notes

_SEQUENCER = 0


class Carrier(Protocol):
    """A way to move tensors. Each call blocks until its transfer is done, or queues it on this thread's stream."""

    def send(self, peer: int, data: Tensor) -> None: ...

    def receive(self, peer: int, data: Tensor) -> None: ...


def _let_go(_parts: Sequence[Tensor]) -> None:
    pass


class Turns:
    """One worker's transfers over a `Carrier`, made in the order that the first worker gives."""

    def __init__(
        self, me: int, carrier: Carrier, notes: Notes, device: torch.device, fail: Callable[[Exception], None]
    ) -> None:
        self._me, self._carrier, self._notes, self._device = me, carrier, notes, device
        self._copier = copier.Copier(device, fail)
        self._outgoing: dict[int, deque[Sequence[Tensor]]] = defaultdict(deque)
        self._incoming: dict[int, deque[tuple[Sequence[Tensor], torch.cuda.Event | None, Callable[[], None]]]]
        self._incoming = defaultdict(deque)
        self._turns: queue.SimpleQueue[tuple[Kind, int, int] | None] = queue.SimpleQueue()
        self._giving = threading.Lock()
        threading.Thread(target=self._take_all, args=(fail,), name="sparsp-turns", daemon=True).start()

    def offer(self, readers: Iterable[int], parts: Sequence[Tensor]) -> None:
        """Holds a message's parts for their turn. Its header goes out after this, and only once they are computed."""
        for reader in readers:
            self._outgoing[reader].append(parts)

    def expect(self, sender: int, parts: Sequence[Tensor], deliver: Callable[[], None]) -> None:
        """Asks for the sender's next message. With no parts to fill, nothing moves but it keeps its place."""
        self._incoming[sender].append((parts, copier.mark_ready(parts), deliver))
        self._tell(_SEQUENCER, Kind.ASK, sender, bool(parts))

    def hear(self, peer: int, kind: Kind, other: int, wanted: int) -> None:
        if kind != Kind.ASK:
            self._turns.put((kind, other, wanted))
            return
        with self._giving:
            self._tell(other, Kind.SEND, peer, wanted)
            self._tell(peer, Kind.RECEIVE, other, wanted)

    def close(self) -> None:
        self._turns.put(None)
        self._copier.close()

    def _tell(self, worker: int, kind: Kind, other: int, wanted: int) -> None:
        (self.hear if worker == self._me else self._notes.write)(worker, kind, other, wanted)

    def _take_all(self, fail: Callable[[Exception], None]) -> None:
        try:
            self._copier.enter()
            while (turn := self._turns.get()) is not None:
                self._take(*turn)
        except Exception as error:
            fail(error)

    def _take(self, kind: Kind, peer: int, wanted: int) -> None:
        done: Callable[[], None]
        if kind == Kind.SEND:
            parts = self._outgoing[peer].popleft()
            for part in parts if wanted else ():
                self._carrier.send(peer, part.to(self._device))
            done = functools.partial(_let_go, parts)
        else:
            parts, allocated, done = self._incoming[peer].popleft()
            self._copier.follow(allocated)  # with cudaMallocAsync, memory exists only from its place in a stream
            for part in parts:
                self._carrier.receive(peer, part)
        self._copier.then(done, wait=bool(wanted))
