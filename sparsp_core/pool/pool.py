"""The host's side of a pool: requests to its workers, and their supervision. One thread uses it at a time."""

import contextlib
import functools
import itertools
import logging
import queue
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

import torch

from sparsp_core.errors import (
    CrossingLostError,
    MachineLostError,
    RequestError,
    WorkerError,
    WorkerLostError,
    WorkerMemoryError,
)
from sparsp_core.pool.devices import Device
from sparsp_core.pool.process import START_SECONDS, Process, Watchdog
from sparsp_core.pool.requests import Reply, Request, Reset
from sparsp_core.remote.client import RemoteMachine
from sparsp_core.transport import values, wiring
from sparsp_core.transport.message import Message
from sparsp_core.transport.router import Router

SILENT_SECONDS = 20
_ABORT_SECONDS = 2.5
_TICK = 0.1


@dataclass(eq=False)
class Pending(Generic[Reply]):
    """A request that was sent, and its replies so far, by worker."""

    kind: type[Request[Reply]]
    workers: list[int]
    replies: dict[int, Reply] = field(default_factory=dict)

    @property
    def done(self) -> bool:
        return len(self.replies) == len(self.workers)


@dataclass(eq=False, kw_only=True)
class _Held:
    """A delayed request, which these workers get after `lag` more have been sent."""

    number: int
    workers: list[int]
    lag: int
    send: Callable[[list[int]], None]


def _carry_on() -> None:
    pass


class Pool:
    """Starts a worker on each device, sends them requests and supervises them.

    Each worker makes a `service`, named as module:class, whose methods serve the requests. The devices come machine by
    machine, and this machine's first. A worker's start may stand still for `start_seconds`.

    `check` is called ten times a second during any wait, and cancels it by raising. A WorkerError closes the pool,
    except that a worker which runs out of memory in a request stays, for another try after `abort`.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        service: str,
        setup: dict[str, Any],
        *,
        pin: bool = True,
        start_seconds: float = START_SECONDS[-1],
    ) -> None:
        self.devices, self.everyone = tuple(devices), list(range(len(devices)))
        self.check: Callable[[], None] = _carry_on
        self.meters: dict[int, dict[str, Any]] = {}  # as of each worker's latest reply
        self.closed = self.stalled = False  # `stalled`: it was closed because a worker's start stood still
        self.processes: list[Process] = []
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._open: dict[int, Pending[Any]] = {}
        self._held: list[_Held] = []
        self._next_id = self._floor = 0
        self.machines = {name: list(own) for name, own in itertools.groupby(self.everyone, lambda w: devices[w].place)}
        self.near, self.remotes = self.machines.get("", []), dict[str, RemoteMachine]()
        ends = wiring.wire(len(self.near))
        self._router = Router(ends[wiring.HOST], self._inbox.put, self._lose)
        self.service, self.threads = service, max(1, torch.get_num_threads() // max(1, len(self.near)))
        config = {
            "service": service,
            "setup": setup,
            "threads": self.threads,
            "pin": pin,
            "start_seconds": start_seconds,
        }
        try:
            for worker in self.near:
                self.processes.append(Process(devices[worker], ends[worker], config))
            for name, own in self.machines.items():
                if machine := devices[own[0]].machine:
                    positions = [devices[worker].position for worker in own]
                    self.remotes[name] = RemoteMachine(
                        machine, positions, own[0], config, self._router, self._inbox.put
                    )
        except BaseException:
            self.close()
            raise
        self._watch = Watchdog(self._router.mesh.heard, dict(enumerate(self.processes)), start_seconds)

    def submit(self, workers: Iterable[int], request: Request[Reply]) -> Pending[Reply]:
        """Sends a request and returns at once. Its tensors must not be changed afterwards."""
        if self.closed:
            raise WorkerLostError("The pool was closed while it was in use.")
        tensors: list[torch.Tensor] = []
        body = {"id": self._next_id, "request": values.pack(request, tensors)}
        pending = self._open[self._next_id] = Pending(type(request), list(workers))
        send = functools.partial(self._router.send, tag="request", body=body, tensors=tensors, on_cpu=request.on_cpu)
        lags = {worker: request.lag(worker) for worker in pending.workers}
        send([worker for worker in lags if not lags[worker]])
        for lag in set(lags.values()) - {0}:
            late = [worker for worker in lags if lags[worker] == lag]
            self._held.append(_Held(number=self._next_id, workers=late, lag=lag, send=send))
        if not any(lags.values()):
            for held in self._held:
                held.lag -= 1
            self._release(lambda held: not held.lag)
        self._next_id += 1
        return pending

    def _release(self, due: Callable[[_Held], bool]) -> None:
        for held in list(filter(due, self._held)):
            self._held.remove(held)
            held.send(held.workers)

    def wait(self, pending: Pending[Reply], seconds: float = float("inf")) -> list[Reply]:
        deadline = time.monotonic() + seconds
        while not pending.done:
            self.pump()
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {seconds:g} s")
        return [pending.replies[worker] for worker in pending.workers]

    def call(self, workers: Iterable[int], request: Request[Reply]) -> list[Reply]:
        return self.wait(self.submit(workers, request))

    def pump(self) -> None:
        """Takes in one reply, or waits a moment for one."""
        self.check()
        if frozen := self._watch.frozen(SILENT_SECONDS):
            self.close()
            self.stalled = not self.processes[frozen[0]].ready
            raise WorkerLostError(f"{self.processes[frozen[0]].label} {frozen[1]}.")
        self._release(lambda held: held.number == min(self._open))  # no reply is due that could lead to more requests
        with contextlib.suppress(queue.Empty):
            self._take(self._inbox.get(timeout=_TICK))

    def wake(self) -> None:
        """Ends the current wait in `pump`. Any thread may call this."""
        self._inbox.put(Message(wiring.HOST, "wake"))

    def void(self, spare: type | None = None) -> None:
        """Withdraws the open requests, except those of the `spare` kind."""
        self._open = {number: request for number, request in self._open.items() if request.kind is spare}
        self._held = [held for held in self._held if held.number in self._open]
        self._release(lambda _: True)
        self._floor = self._next_id
        self._router.send(self.everyone, "abort", {"floor": self._floor, "spared": list(self._open)})

    def abort(self) -> None:
        """Withdraws every open request. Workers that do not stop soon are killed, which closes the pool."""
        if self.closed:
            return
        self.check = _carry_on
        self.void()
        self.tell(self.everyone, Reset(), _ABORT_SECONDS)

    def tell(self, workers: Iterable[int], request: Request[None], seconds: float) -> None:
        """Runs a clean-up request, and closes the pool instead of raising if it fails or takes too long."""
        try:
            self.wait(self.submit(workers, request), seconds)
        except (TimeoutError, WorkerError):
            self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed, self._held = True, []
        for process in self.processes:
            process.kill()
        for remote in self.remotes.values():
            remote.close()
        self._router.mesh.close()
        for process in self.processes:
            process.ending()
        self._router.mesh.join(1)
        del self._router  # which holds the shared memory, and refers back to this pool

    def _lose(self, peer: int, error: Exception) -> None:
        self._inbox.put(Message(peer, "lost", {"cause": "" if isinstance(error, EOFError) else repr(error)}))

    def _take(self, message: Message) -> None:
        body = message.body
        if message.error:  # the host had no RAM for a reply
            raise message.error
        if message.tag == "reply" and message.sender in self.near:
            self.processes[message.sender].ready = True
        if message.tag == "reply" and (request := self._open.get(body["id"])):
            request.replies[message.sender] = values.unpack(body["result"], message.tensors)
            self.meters[message.sender] = body["meter"]
            if request.done:
                del self._open[body["id"]]
        if message.tag in ("failed", "lost"):
            self._raise(message)
        if message.tag == "gone":
            self.close()
            self.stalled = body["stalled"]
            raise MachineLostError(self.devices[message.sender].place, body["cause"])
        if message.tag == "cut":
            self.close()
            ends = " and ".join(self.devices[worker].name for worker in (message.sender, body["peer"]))
            raise CrossingLostError(f"The direct link between {ends} failed ({body['cause']}).")

    def _raise(self, message: Message) -> None:
        body = message.body
        if not body.get("memory") or body["id"] is None:
            self.close()
        elif body["id"] < self._floor and body["id"] not in self._open:
            return  # its request was withdrawn, as when several workers run out together
        if message.sender == wiring.HOST:
            raise WorkerError(f"Sending to the workers failed: {body['cause']}")
        device = self.devices[message.sender]
        label = f"The worker on {device.name}" if device.machine else self.processes[message.sender].label
        if message.tag == "lost":
            ending = self.processes[message.sender].ending()
            raise WorkerLostError(f"{label} died; the system may be out of RAM. {body['cause']}{ending}")
        if body["memory"]:
            raise WorkerMemoryError(
                f"{label} ran out of memory. Lower the width and height or block_latents, close other programs "
                f"that use the card, or add a device. {body['cause']}",
                message.sender,
            )
        logging.error("SparSP: %s failed.\n%s", label, body["traceback"])
        if device.machine:  # if the cause is not that machine's own, the run meets it again here
            raise MachineLostError(device.place, f"failed: {body['cause']}")
        request = self._open.get(body["serving"])
        raise RequestError(f"{label} failed: {body['cause']}", body["cause"], request.kind if request else None)
