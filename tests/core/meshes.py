"""A pool's meshes in one process, with stand-ins for a card's streams and for NCCL."""

import collections
import ctypes
import queue
import threading
import time

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from sparsp_core.transport import copier, wiring
from sparsp_core.transport.mesh import Mesh

PATIENCE = 120


def content(number, size):
    return (torch.arange(251, dtype=torch.uint8) + number % 256).repeat(size // 251 + 1)[:size]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Meshes:
    """A message is copied as it is delivered, so one that comes before its bytes is seen to be wrong."""

    def __init__(self, workers, delay=lambda: None):
        ends, self.losses = wiring.wire(workers), []
        self.inboxes = {me: queue.SimpleQueue() for me in ends}

        def mesh(me):
            def deliver(message):
                seen = type(message)(**{**vars(message), "tensors": [x.clone() for x in message.tensors]})
                delay()
                self.inboxes[me].put(seen)

            return Mesh(ends[me], torch.device("cpu"), deliver, lambda at, why: self.losses.append((me, at, type(why))))

        self.all = {me: mesh(me) for me in ends}

    def get(self, me):
        return self.inboxes[me].get(timeout=PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for mesh in self.all.values():
            mesh.close()


class Event:
    def __init__(self, cards, reach):
        self.cards, self.reach = cards, reach

    def synchronize(self):
        self.cards.waiters.add(threading.current_thread().name)
        self.reach()


class Stream:
    """It does its work as late as a card may: only when an event after that work is waited for."""

    def __init__(self, cards):
        self.cards, self.work, self.done, self.lock = cards, [], 0, threading.Lock()

    def enter(self):
        self.cards.current.stream = self

    def follow(self, event):
        self.work.append(event.reach)

    def copy(self, target, source):
        """Like a card, it keeps only addresses."""
        assert self.cards.current.stream is self
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in (target, source)]
        addresses = (target.data_ptr(), source.data_ptr(), source.nbytes)

        def move():
            assert not any(storage.expired() for storage in storages), "memory was freed during its copy"
            ctypes.memmove(*addresses)

        self.work.append(move)
        self.cards.copies += 1
        return True

    def mark(self):
        count = len(self.work)

        def reach():
            with self.lock:
                while self.done < count:
                    self.work[self.done]()
                    self.done += 1

        return Event(self.cards, reach)


class Cards:
    """Makes the transport treat every tensor as if it were on a card."""

    def __init__(self, monkeypatch):
        self.copies, self.waiters, self.current, self._unsent = 0, set(), threading.local(), []
        monkeypatch.setattr(copier, "side_stream", lambda _: Stream(self))
        monkeypatch.setattr(copier, "mark_ready", self._mark_ready)

    def _mark_ready(self, tensors):
        if stream := getattr(self.current, "stream", None):
            return stream.mark() if tensors else None
        steps, self._unsent = self._unsent, []

        def reach():
            while steps:
                steps.pop()()

        return Event(self, reach) if tensors else None

    def computing(self, values, gate=None, error=None):
        """A tensor for the next message, which gets its values only when its event is reached."""
        tensor = torch.full_like(values, 255)
        address, storage = tensor.data_ptr(), StorageWeakRef(tensor.untyped_storage())

        def compute():
            assert gate is None or gate.wait(PATIENCE)
            if error:
                raise error
            if not storage.expired():
                ctypes.memmove(address, values.data_ptr(), values.nbytes)

        self._unsent.append(compute)
        return tensor


class Rendezvous:
    """Carriers whose sends and receives each block until the other end comes. It notes the threads that call."""

    def __init__(self, meshes):
        self.threads = collections.defaultdict(set)
        workers = [me for me in meshes.all if me != wiring.HOST]
        self.lines = {(a, b): queue.Queue() for a in workers for b in workers}
        for me in workers:
            meshes.all[me].carry_by(_Carrier(self, me))


class _Carrier:
    def __init__(self, rendezvous, me):
        self.rendezvous, self.me = rendezvous, me

    def send(self, peer, data):
        self.rendezvous.threads[self.me].add(threading.get_ident())
        self.rendezvous.lines[self.me, peer].put(data)
        self.rendezvous.lines[self.me, peer].join()

    def receive(self, peer, data):
        self.rendezvous.threads[self.me].add(threading.get_ident())
        data.copy_(self.rendezvous.lines[peer, self.me].get())
        self.rendezvous.lines[peer, self.me].task_done()
