"""Uploads weights to other machines in the background, and maps them there.

Each part becomes a file that is named by its digest: the length of a JSON table, that table, and from the next page on
the part's tensors, each aligned.
"""

import contextlib
import hashlib
import json
import logging
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sparsp_core import disk_cache
from sparsp_core.errors import MachineError, MachineLostError
from sparsp_core.remote.blob_cache import pointer
from sparsp_core.remote.client import RemoteMachine
from sparsp_core.remote.tls import STALL_SECONDS, TlsSocket
from sparsp_core.transport import values
from sparsp_core.transport.message import as_bytes
from sparsp_core.transport.regions import File
from sparsp_core.weights.shared import Modules, Part, PartState, SharedWeights, WeightParts, aligned, tensor_at

_LENGTH_BYTES, _PAGE = 8, 4096


def file_of(modules: Modules) -> Iterator[Any]:
    """Yields the bytes of a part's file, in buffers that are views of the tensors."""
    tensors: list[Tensor] = []
    packed, places, end = values.pack(modules, tensors), [], 0
    for tensor in tensors:
        places.append([end, str(tensor.dtype), tensor.shape])
        end += aligned(tensor.nbytes)
    table = json.dumps([packed, places]).encode()
    opening = len(table).to_bytes(_LENGTH_BYTES, "little") + table
    yield opening.ljust(aligned(len(opening), _PAGE), b"\0")
    for tensor in tensors:
        yield as_bytes(tensor).numpy()
        yield bytes(aligned(tensor.nbytes) - tensor.nbytes)


@values.record
@dataclass(frozen=True)
class RemoteAddress:
    """All that a worker on another machine needs to open uploaded weights. `folder` has the `pointer` files."""

    folder: str
    name: str
    parts: tuple[Part, ...]

    def open(self) -> WeightParts:
        return _RemoteWeights(self)


class _RemoteWeights(WeightParts):
    def __init__(self, address: RemoteAddress) -> None:
        self._address, self.parts = address, address.parts
        self._files: dict[int, tuple[Any, Tensor]] = {}  # each part's table and data

    def state(self, index: int) -> PartState:
        if index not in self._files:
            with contextlib.suppress(FileNotFoundError, PermissionError):  # the latter while Windows replaces it
                path = pointer(self._address.folder, self._address.name, index).read_text(encoding="utf-8")
                content = File.at(path).map()
                end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].numpy().tobytes(), "little")
                table = json.loads(content[_LENGTH_BYTES:end].numpy().tobytes())
                self._files[index] = table, content[aligned(end, _PAGE) :]
        return PartState.FINAL if index in self._files else PartState.EMPTY

    def pieces(self, index: int) -> list[Tensor]:
        return [self._files[index][1]]

    def read(self, index: int, copy: Tensor | None = None) -> Modules:
        (packed, places), data = self._files[index]
        return values.unpack(packed, [tensor_at(data if copy is None else copy, *place) for place in places])


@dataclass(eq=False)
class Upload:
    """Shared weights to be uploaded. Their digests are cached under `quick_hash`, as a hint for later plans."""

    weights: SharedWeights
    quick_hash: str = ""
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    digests: dict[int, str] = field(default_factory=dict)


def _known(quick_hash: str) -> dict[str, str]:
    return disk_cache.load(f"digests {quick_hash}") or {}


class _Transfer:
    def __init__(self, loads: Sequence[tuple[Upload, Sequence[int]]], needed: bool) -> None:
        self.loads, self.needed, self._stopped = loads, needed, threading.Event()
        self.sock: TlsSocket | None = None
        self.done: Future[None] = Future()

    def check(self) -> None:
        if self._stopped.is_set():
            raise CancelledError

    def stop(self) -> None:
        self._stopped.set()
        if self.sock:
            self.sock.cut()


class Uploader:
    """Sends parts of weights to one other machine, on a thread of its own, unless they are on its disk already."""

    def __init__(self, remote: RemoteMachine) -> None:
        self._machine, self._connection, self._folder = remote.machine, remote.connection, remote.folder
        self._stored = set(remote.stored)
        self._sender = ThreadPoolExecutor(1, "sparsp-upload")
        self._latest: _Transfer | None = None
        self.sent_bytes = 0

    def address(self, upload: Upload) -> RemoteAddress:
        return RemoteAddress(self._folder, upload.name, upload.weights.parts)

    def holds(self, quick_hash: str) -> set[int]:
        """Returns the parts of a model that are likely to be on the machine's disk."""
        return {int(index) for index, digest in _known(quick_hash).items() if digest in self._stored}

    def send(self, loads: Sequence[tuple[Upload, Sequence[int]]], *, needed: bool = True) -> None:
        """Starts to upload these parts in order, in place of earlier ones. Unless `needed`, a failure is no error."""
        self.stop()
        self._latest = transfer = _Transfer(loads, needed)
        transfer.done = self._sender.submit(self._upload, transfer)

    def stop(self, chosen: Callable[[Upload], bool] = lambda _: True) -> None:
        if self._latest and any(chosen(upload) for upload, _ in self._latest.loads):
            self._latest.stop()
            self._latest = None

    def check(self) -> None:
        """Raises the error of a failed upload, since the workers would wait for their weights for ever."""
        if (transfer := self._latest) and transfer.done.done() and (error := transfer.done.exception()):
            self._latest = None
            cause = error.cause if isinstance(error, MachineError) else f"did not get its weights ({error})."
            cause = f"took no weights for {STALL_SECONDS} s." if isinstance(error, TimeoutError) else cause
            if transfer.needed:
                raise MachineLostError(self._machine.name, cause)
            logging.warning("SparSP: the machine %s %s", self._machine.name, cause)

    def close(self) -> None:
        self.stop()
        self._sender.shutdown(wait=False)

    def _answer(self, sock: TlsSocket) -> dict[str, Any]:
        if "refusal" in (answer := sock.recv_json()):
            raise MachineError(self._machine.name, answer["refusal"])
        return answer

    def _upload(self, transfer: _Transfer) -> None:
        total = sum(upload.weights.parts[index].size for upload, parts in transfer.loads for index in parts)
        keep = [upload.name for upload, _ in transfer.loads]
        transfer.sock = sock = self._machine.dial("store", connection=self._connection, total=total, keep=keep)[0]
        with contextlib.closing(sock):
            sock.wait_at_most(STALL_SECONDS)
            for upload, parts in transfer.loads:
                for index in parts:
                    transfer.check()
                    upload.weights.await_state(index, PartState.FINAL, transfer.check)
                    self._upload_part(sock, upload, index, transfer.check)

    def _upload_part(self, sock: TlsSocket, upload: Upload, index: int, check: Callable[[], None]) -> None:
        buffers = list(file_of(upload.weights.read(index)))
        if index not in upload.digests:
            digest = hashlib.sha256()
            for buffer in buffers:
                digest.update(buffer)
            check()  # or the copy may have been dropped, and its memory given to another
            upload.digests[index] = digest.hexdigest()
            if upload.quick_hash:
                disk_cache.store(
                    f"digests {upload.quick_hash}", _known(upload.quick_hash) | {str(index): upload.digests[index]}
                )
        size = sum(map(len, buffers))
        sock.send_json(name=upload.name, index=index, digest=upload.digests[index], size=size)
        if not self._answer(sock)["has"]:
            for buffer in buffers:
                sock.send_bytes(buffer)
            self.sent_bytes += size
        self._stored = set(self._answer(sock)["stored"])
