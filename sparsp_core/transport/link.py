"""A worker's messages to and from the other workers, for the request that it is serving."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from sparsp_core.transport import copier, precision
from sparsp_core.transport.crossing import MultiMachineMesh
from sparsp_core.transport.message import Message
from sparsp_core.transport.meter import Meter


class Mailbox:
    """Holds received messages. Those with the same sender and tag are taken in the order in which they came."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[int, str], deque[Message]] = {}
        self._changed = threading.Condition()

    def put(self, message: Message) -> None:
        with self._changed:
            self._waiting.setdefault((message.sender, message.tag), deque()).append(message)
            self._changed.notify_all()

    def has(self, sender: int, tag: str) -> bool:
        return (sender, tag) in self._waiting

    def take(self, sender: int, tag: str, check: Callable[[], None]) -> Message:
        """Waits for a message. `check` is called ten times a second, and gives up by raising."""
        key = (sender, tag)
        with self._changed:
            while not self._changed.wait_for(lambda: key in self._waiting, 0.1):
                check()
            message = self._waiting[key].popleft()
            if not self._waiting[key]:
                del self._waiting[key]
        copier.claim(message.tensors)
        return message

    def clear(self) -> None:
        with self._changed:
            self._waiting.clear()


_ATTENTION_TAGS = ("kv", "qkv", "out")
_BULK_TAGS = (*_ATTENTION_TAGS, "hidden")  # what `precision` applies to


class Aborted(BaseException):
    """The host no longer wants the request that is being served."""


class Link:
    """A worker's end of the transport, which keeps each request's messages apart.

    Every worker in a request knows it by one number. Requests below `floor` are void, except the `spared` ones.
    """

    def __init__(self, device: torch.device, connect: Callable[[Callable[[Message], None]], MultiMachineMesh]) -> None:
        """Connects by calling `connect`, which makes the mesh from the function that takes its messages."""
        self.device, self.mailbox, self.meter = device, Mailbox(), Meter(device)
        self.requests: queue.SimpleQueue[Message] = queue.SimpleQueue()  # from the host, in order
        self.request = self.floor = 0
        self.spared: list[int] = []
        self.precision = "exact"
        self.mesh = connect(self._deliver)

    def _deliver(self, message: Message) -> None:
        if message.tag == "request":
            self.requests.put(message)
        elif message.tag == "abort":
            self.spared = message.body["spared"]
            self.floor = message.body["floor"]
        elif self.wants(int(message.tag.partition("/")[0])):
            self.mailbox.put(message)

    def wants(self, request: int) -> bool:
        return request >= self.floor or request in self.spared

    def check(self) -> None:
        if not self.wants(self.request):
            raise Aborted

    def send(self, workers: Iterable[int], tag: str, tensors: Sequence[Tensor]) -> None:
        body, readers = {}, list(workers)
        if readers and self.precision == "int8" and tag in _BULK_TAGS:
            body["int8"], tensors = precision.pack(tensors)
        self.mesh.send(readers, f"{self.request}/{tag}", body, tensors)

    def receive(self, worker: int, tag: str, blocked_as: str = "transfer") -> Sequence[Tensor]:
        return _content(self.take(worker, tag, blocked_as))

    def take(self, worker: int, tag: str, blocked_as: str = "transfer") -> Message:
        """Waits for the next message with this tag, and returns it still packed."""
        tag = f"{self.request}/{tag}"
        blocked = not self.mailbox.has(worker, tag)
        if blocked:
            self.meter.enter(blocked_as)
        message = self.mailbox.take(worker, tag, self.check)
        if blocked:
            self.meter.enter("compute")
        if message.error:
            try:
                raise message.error
            finally:
                del message  # or the error and its traceback would hold each other, and so the request's tensors
        return message


def _content(message: Message) -> Sequence[Tensor]:
    return precision.unpack(message.body["int8"], message.tensors) if "int8" in message.body else message.tensors


class Ranks:
    """Sends to and receives from one stage's workers by rank, and counts the bytes that attention receives."""

    def __init__(self, link: Link, workers: Sequence[int]) -> None:
        self._link, self._workers = link, workers

    def send(self, ranks: Iterable[int], tag: str, tensors: Sequence[Tensor]) -> None:
        self._link.send([self._workers[rank] for rank in ranks], tag, tensors)

    def receive(self, rank: int, tag: str) -> Sequence[Tensor]:
        message = self._link.take(self._workers[rank], tag)
        kind = "kv_bytes" if tag in _ATTENTION_TAGS else "other_bytes"
        self._link.meter.counts[kind] += sum(tensor.nbytes for tensor in message.tensors)
        return _content(message)
