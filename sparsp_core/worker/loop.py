"""A worker's main loop: it serves the host's requests one at a time, in order."""

import faulthandler
import gc
import importlib
import logging
import os
import queue
import threading
import time
from pathlib import Path
from typing import Any

import torch

from sparsp_core import remembered
from sparsp_core.pool import protocol
from sparsp_core.transport import copier, values, wiring
from sparsp_core.transport.crossing import WideMesh
from sparsp_core.transport.message import Message
from sparsp_core.transport.wiring import HOST
from sparsp_core.worker import failure
from sparsp_core.worker.link import Aborted, Link
from sparsp_core.worker.out_of_memory import is_out_of_memory, unswallowed

BEAT_SECONDS = 0.5


class Worker:
    def __init__(self, orders: dict[str, Any]) -> None:
        self._orders = orders
        self._requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
        if orders["device"] != "cpu":
            torch.cuda.init()  # its memory statistics do not do this for themselves
        self._link = Link(torch.device(orders["device"]))
        ends = wiring.adopt(orders["wiring"])
        self._link.mesh = WideMesh(ends, self._link.device, self._deliver, self._lose, pin=orders["pin"])
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        while True:
            self._link.mesh.beat(HOST)
            time.sleep(BEAT_SECONDS)

    def _deliver(self, message: Message) -> None:
        if message.tag == "request":
            self._requests.put(message)
        elif message.tag == "abort":
            self._link.spared = message.body["spared"]
            self._link.floor = message.body["floor"]
        elif self._link.wants(int(message.tag.partition("/")[0])):
            self._link.mailbox.put(message)

    def _lose(self, peer: int, error: Exception) -> None:
        if not isinstance(error, EOFError):
            self._fail(error)
        elif peer == HOST:
            os._exit(0)

    def _fail(self, error: BaseException) -> None:
        failure.report(self._link, error, None)
        threading.Event().wait()  # the host ends the pool; leaving first would look like a crash

    def _serve(self, service: Any, request: Message) -> None:
        link = self._link
        link.request = request.body["id"]
        try:
            link.check()
            if request.error:
                raise request.error
            copier.claim(request.tensors)
            link.meter.enter("compute")
            asked = values.unpack(request.body["request"], request.tensors)
            link.meter.label = type(asked).__name__
            service.cap_memory()
            with unswallowed():
                result = protocol.answer(service, asked)
        except Aborted:
            return
        finally:
            link.meter.enter("wait")
        tensors: list[torch.Tensor] = []
        body = {"id": link.request, "result": values.pack(result, tensors), "meter": link.meter.read()}
        link.mesh.send([HOST], "reply", body, tensors, on_cpu=True)

    def _serve_or_recover(self, service: Any) -> None:
        try:
            return self._serve(service, self._requests.get())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            failure.report(self._link, error, self._link.request)
        return service.recover()  # only now, since the error held on to the job's tensors

    def run(self) -> None:
        try:
            module, name = self._orders["service"].split(":")
            service = getattr(importlib.import_module(module), name)(self._link, **self._orders["setup"])
            gc.enable()
            with torch.inference_mode():
                while True:
                    self._serve_or_recover(service)
        except Exception as error:
            self._fail(error)


def serve(orders: dict[str, Any]) -> None:
    faulthandler.enable()
    logging.basicConfig(level=logging.INFO, format="[%(levelname)s] %(message)s", force=True)
    torch.set_num_threads(orders["threads"])
    remembered.use_folder(orders["remembered"] and Path(orders["remembered"]))
    Worker(orders).run()
