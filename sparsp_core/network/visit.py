"""One ComfyUI's use of this machine: its workers here, and their messages. When it ends, the cards are free."""

import logging
import queue
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparsp_core.network.channel import Channel
from sparsp_core.network.line import ANSWER_SECONDS, Line
from sparsp_core.pool.devices import Device
from sparsp_core.pool.process import Process, Watch
from sparsp_core.transport import wiring
from sparsp_core.transport.envelopes import FAR, Hub, wrap
from sparsp_core.transport.message import Message

SILENT_SECONDS = 30  # of ComfyUI, whose threads may be held up while it loads a model
_FROZEN_SECONDS = 17
_TICK = 0.2


class Visit:
    """The workers are numbered from `first` on, as the pool knows them."""

    def __init__(self, caller: str, name: str, devices: Sequence[Device], first: int, orders: dict[str, Any]) -> None:
        self.caller, self.name, self._devices, self._first = caller, name, devices, first
        self._orders = orders | {"threads": max(1, torch.get_num_threads() // len(devices))}
        self._pointers = tempfile.TemporaryDirectory(prefix="sparsp-", ignore_cleanup_errors=True)
        self.folder = self._pointers.name
        self.back: queue.SimpleQueue[Line] = queue.SimpleQueue()  # the line to ComfyUI, which it opens second
        self.lines: list[Line] = []  # those that bring weights
        self._events: queue.SimpleQueue[tuple[int, str]] = queue.SimpleQueue()
        self.over = threading.Event()

    def end(self, cause: str) -> None:
        self._events.put((wiring.HOST, cause))

    def run(self, line: Line, freed: Callable[[], None]) -> None:
        try:
            self._host(Channel(line, self.back.get(timeout=2 * ANSWER_SECONDS), SILENT_SECONDS))
        except queue.Empty:
            line.close()
        finally:
            for each in self.lines:
                each.cut()
            self._pointers.cleanup()
            freed()
            self.over.set()

    def _host(self, channel: Channel) -> None:
        def to_comfyui(message: Message) -> None:
            if message.error:
                raise message.error
            if process := processes.get(message.sender):
                process.ready = True
            channel.send(FAR, wrap(message.sender, [wiring.HOST], message.tag, message.body, True), message.tensors)

        ends, processes = wiring.wire(len(self._devices), self._first), dict[int, Process]()
        hub = Hub(ends[wiring.HOST], to_comfyui, lambda worker, _: self._events.put((worker, "died")), channel.send)
        try:
            for worker, device in enumerate(self._devices, self._first):
                processes[worker] = Process(device, ends[worker], self._orders)
            channel.start(hub.take, self.end)
            self._supervise(channel, processes, Watch(hub.mesh.heard, processes, self._orders["start_seconds"]))
        finally:
            channel.close()
            for process in processes.values():
                process.kill()
            hub.mesh.close()
            for process in processes.values():
                process.ending()

    def _supervise(self, channel: Channel, processes: dict[int, Process], watch: Watch) -> None:
        while True:
            frozen = None
            try:
                worker, cause = self._events.get(timeout=_TICK)
            except queue.Empty:
                if not (frozen := watch.frozen(_FROZEN_SECONDS)):
                    continue
                worker, cause = frozen
            if worker == wiring.HOST:
                logging.info("ComfyUI %s. The devices are free.", cause)
                return
            if process := processes.pop(worker, None):  # ComfyUI ends the visit once it has heard of it
                process.kill()
                logging.warning("%s", text := f"{process.label} {cause}. {process.ending()}")
                channel.send("gone", {"cause": text, "stalled": bool(frozen) and not process.ready})
