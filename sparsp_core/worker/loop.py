"""A worker's main loop: it serves the host's requests one at a time, in order."""

import faulthandler
import gc
import importlib
import logging
import os
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import torch

from sparsp_core import disk_cache
from sparsp_core.out_of_memory import is_out_of_memory, reraising_memory_errors
from sparsp_core.pool import requests
from sparsp_core.transport import copier, values, wiring
from sparsp_core.transport.crossing import MultiMachineMesh
from sparsp_core.transport.link import Aborted, Link
from sparsp_core.transport.message import Message
from sparsp_core.transport.wiring import HOST

BEAT_SECONDS = 0.5


class Worker:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        if config["device"] != "cpu":
            torch.cuda.init()  # its memory statistics do not do this for themselves
        device, ends = torch.device(config["device"]), wiring.adopt(config["wiring"])
        self._link = Link(
            device, lambda deliver: MultiMachineMesh(ends, device, deliver, self._lose, pin=config["pin"])
        )
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        while True:
            self._link.mesh.beat(HOST)
            time.sleep(BEAT_SECONDS)

    def _lose(self, peer: int, error: Exception) -> None:
        if not isinstance(error, EOFError):
            self._fail(error)
        elif peer == HOST:
            os._exit(0)

    def _fail(self, error: BaseException) -> None:
        report(self._link, error, None)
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
            with reraising_memory_errors():
                result = requests.answer(service, asked)
        except Aborted:
            return
        finally:
            link.meter.enter("wait")
        tensors: list[torch.Tensor] = []
        body = {"id": link.request, "result": values.pack(result, tensors), "meter": link.meter.read()}
        link.mesh.send([HOST], "reply", body, tensors, on_cpu=True)

    def _serve_or_recover(self, service: Any) -> None:
        try:
            return self._serve(service, self._link.requests.get())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            report(self._link, error, self._link.request)
        return service.recover()  # only now, since the error held on to the request's tensors

    def run(self) -> None:
        try:
            module, name = self._config["service"].split(":")
            service = getattr(importlib.import_module(module), name)(self._link, **self._config["setup"])
            gc.enable()
            with torch.inference_mode():
                while True:
                    self._serve_or_recover(service)
        except Exception as error:
            self._fail(error)


def serve(config: dict[str, Any]) -> None:
    faulthandler.enable()
    logging.basicConfig(level=logging.INFO, format="[%(levelname)s] %(message)s", force=True)
    torch.set_num_threads(config["threads"])
    disk_cache.use_folder(config["disk_cache"] and Path(config["disk_cache"]))
    Worker(config).run()


def report(link: Link, error: BaseException, request: int | None) -> None:
    """Reports an error to the host, which ends the pool unless it is only that a `request` ran out of memory."""
    body = {"cause": f"{type(error).__name__}: {error}", "traceback": "".join(traceback.format_exception(error))}
    serving = link.request if request is None else request
    link.mesh.send([HOST], "failed", {**body, "memory": is_out_of_memory(error), "id": request, "serving": serving})
