"""Sends parts of master copies to one machine, behind the jobs that wait for them."""

import contextlib
import hashlib
import logging
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from sparsp_core import remembered
from sparsp_core.errors import MachineError, MachineLostError
from sparsp_core.network.line import STALL_SECONDS, Line
from sparsp_core.network.machines import Machine
from sparsp_core.transport import mirror
from sparsp_core.transport.master import Master, State


@dataclass(eq=False)
class Cargo:
    """A master copy on its way out. Its digests are remembered under `sketch`, as a hint for later plans."""

    master: Master
    sketch: str = ""
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    digests: dict[int, str] = field(default_factory=dict)


def _known(sketch: str) -> dict[str, str]:
    return remembered.recall(f"digests {sketch}") or {}


class _Shipment:
    def __init__(self, loads: Sequence[tuple[Cargo, Sequence[int]]], needed: bool) -> None:
        self.loads, self.needed, self._stopped = loads, needed, threading.Event()
        self.line: Line | None = None
        self.done: Future[None] = Future()

    def check(self) -> None:
        if self._stopped.is_set():
            raise CancelledError

    def stop(self) -> None:
        self._stopped.set()
        if self.line:
            self.line.cut()


class Shipper:
    """`folder` is where that machine's workers look for their parts, and `stored` the digests on its disk."""

    def __init__(self, machine: Machine, visit: str, folder: str, stored: Sequence[str]) -> None:
        self._machine, self._visit, self._folder, self._stored = machine, visit, folder, set(stored)
        self._sender = ThreadPoolExecutor(1, "sparsp-ship")
        self._latest: _Shipment | None = None
        self.sent_bytes = 0

    def mirrored(self, cargo: Cargo) -> mirror.Mirrored:
        return mirror.Mirrored(self._folder, cargo.name, cargo.master.parts)

    def holds(self, sketch: str) -> set[int]:
        """The parts that are likely to be on its disk."""
        return {int(index) for index, digest in _known(sketch).items() if digest in self._stored}

    def send(self, loads: Sequence[tuple[Cargo, Sequence[int]]], *, needed: bool = True) -> None:
        """These parts, in order, in the place of any earlier ones. If they are not `needed`, a failure is no error."""
        self.stop()
        self._latest = shipment = _Shipment(loads, needed)
        shipment.done = self._sender.submit(self._ship, shipment)

    def stop(self, chosen: Callable[[Cargo], bool] = lambda _: True) -> None:
        if self._latest and any(chosen(cargo) for cargo, _ in self._latest.loads):
            self._latest.stop()
            self._latest = None

    def check(self) -> None:
        """Raise what went wrong, since the workers would wait for their weights for ever."""
        if (shipment := self._latest) and shipment.done.done() and (error := shipment.done.exception()):
            self._latest = None
            cause = error.cause if isinstance(error, MachineError) else f"did not get its weights ({error})."
            cause = f"took no weights for {STALL_SECONDS} s." if isinstance(error, TimeoutError) else cause
            if shipment.needed:
                raise MachineLostError(self._machine.name, cause)
            logging.warning("SparSP: the machine %s %s", self._machine.name, cause)

    def close(self) -> None:
        self.stop()
        self._sender.shutdown(wait=False)

    def _answer(self, line: Line) -> dict[str, Any]:
        if "refusal" in (answer := line.hear()):
            raise MachineError(self._machine.name, answer["refusal"])
        return answer

    def _ship(self, shipment: _Shipment) -> None:
        total = sum(cargo.master.parts[index].size for cargo, parts in shipment.loads for index in parts)
        keep = [cargo.name for cargo, _ in shipment.loads]
        shipment.line = line = self._machine.dial("store", visit=self._visit, total=total, keep=keep)[0]
        with contextlib.closing(line):
            line.wait_at_most(STALL_SECONDS)
            for cargo, parts in shipment.loads:
                for index in parts:
                    shipment.check()
                    cargo.master.await_state(index, State.FINAL, shipment.check)
                    self._ship_part(line, cargo, index, shipment.check)

    def _ship_part(self, line: Line, cargo: Cargo, index: int, check: Callable[[], None]) -> None:
        buffers = list(mirror.file_of(cargo.master.read(index)))
        if index not in cargo.digests:
            digest = hashlib.sha256()
            for buffer in buffers:
                digest.update(buffer)
            check()  # or the copy may have been dropped, and its memory given to another
            cargo.digests[index] = digest.hexdigest()
            if cargo.sketch:
                remembered.keep(f"digests {cargo.sketch}", _known(cargo.sketch) | {str(index): cargo.digests[index]})
        size = sum(map(len, buffers))
        line.tell(name=cargo.name, index=index, digest=cargo.digests[index], size=size)
        if not self._answer(line)["has"]:
            for buffer in buffers:
                line.pour(buffer)
            self.sent_bytes += size
        self._stored = set(self._answer(line)["stored"])
