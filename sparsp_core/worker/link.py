"""A worker's line to the other workers, for the request that it is serving."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sparsp_core.transport import precision
from sparsp_core.transport.crossing import WideMesh
from sparsp_core.transport.mailbox import Mailbox
from sparsp_core.transport.message import Message
from sparsp_core.worker.meter import Meter

_ATTENTION_TAGS = ("kv", "qkv", "out")
_BULK_TAGS = (*_ATTENTION_TAGS, "hidden")  # what `precision` applies to


class Aborted(BaseException):
    """The host no longer wants the request that is being served."""


class Link:
    """Every worker in a request knows it by one number, which keeps its messages apart.

    Requests below `floor` are void, except the `spared` ones.
    """

    mesh: WideMesh

    def __init__(self, device: torch.device) -> None:
        self.device, self.mailbox, self.meter = device, Mailbox(), Meter(device)
        self.request = self.floor = 0
        self.spared: list[int] = []
        self.precision = "exact"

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
        """The next message as it travelled."""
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
                del message  # or the error and its traceback would hold each other, and with them the job's tensors
        return message


def _content(message: Message) -> Sequence[Tensor]:
    return precision.unpack(message.body["int8"], message.tensors) if "int8" in message.body else message.tensors


class Ranks:
    """The workers of one stage, by rank. It counts what attention receives."""

    def __init__(self, link: Link, workers: Sequence[int]) -> None:
        self._link, self._workers = link, workers

    def send(self, ranks: Iterable[int], tag: str, tensors: Sequence[Tensor]) -> None:
        self._link.send([self._workers[rank] for rank in ranks], tag, tensors)

    def receive(self, rank: int, tag: str) -> Sequence[Tensor]:
        message = self._link.take(self._workers[rank], tag)
        kind = "kv_bytes" if tag in _ATTENTION_TAGS else "other_bytes"
        self._link.meter.counts[kind] += sum(tensor.nbytes for tensor in message.tensors)
        return _content(message)
