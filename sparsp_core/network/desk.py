"""What serve answers to a ComfyUI that has the key: its offer, one visit at a time, and that visit's weights."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Sequence
from typing import Any

from sparsp_core.errors import InputError
from sparsp_core.network import versions
from sparsp_core.network.depot import Depot
from sparsp_core.network.line import ANSWER_SECONDS, Line
from sparsp_core.network.visit import Visit
from sparsp_core.pool.devices import Device

_BUSY = "is busy with another ComfyUI. It is free once that one's workers have ended."


class Desk:
    """`comfyui` is this machine's folder of it."""

    def __init__(self, devices: Sequence[Device], comfyui: str | None, depot: Depot) -> None:
        self._devices, self._comfyui, self._depot = devices, comfyui, depot
        self._versions, self._instance = versions.here(comfyui), secrets.token_hex(8)
        self._visit: Visit | None = None
        self._taking, self._storing = threading.Lock(), threading.Lock()

    def admit(self, line: Line) -> None:
        """Each answer closes the line, or hands it to a visit."""
        answers = {"offer": self._offer, "take": self._take, "hear": self._hear, "store": self._store}
        try:
            asked = line.hear()
            answers[asked["want"]](line, asked)
        except InputError as refusal:
            logging.info("A ComfyUI was told that this machine %s", refusal)
            with contextlib.closing(line), contextlib.suppress(OSError):
                line.tell(refusal=str(refusal))
        except OSError as error:
            logging.debug("A line broke: %r", error)
            line.close()

    def _check_free(self, asked: dict[str, Any]) -> Visit | None:
        if (visit := self._visit) and visit.caller != asked["caller"]:
            raise InputError(_BUSY)
        return visit

    def _own(self, asked: dict[str, Any]) -> Visit:
        if not (visit := self._visit) or visit.name != asked["visit"]:
            raise InputError("has ended its workers.")
        return visit

    def _offer(self, line: Line, asked: dict[str, Any]) -> None:
        self._check_free(asked)
        devices = [(device.index, device.model, device.uuid) for device in self._devices]
        line.tell(devices=devices, versions=self._versions, instance=self._instance)
        line.close()

    def _take(self, line: Line, asked: dict[str, Any]) -> None:
        orders = asked["orders"]
        if "folder" in orders["setup"]:
            orders["setup"]["folder"] = self._comfyui
        if max(asked["devices"]) >= len(self._devices):
            raise InputError("offers fewer devices than a moment ago. Run again.")
        devices = [self._devices[position] for position in asked["devices"]]
        with self._taking:
            if earlier := self._check_free(asked):
                earlier.end("starts its workers anew")
                earlier.over.wait(ANSWER_SECONDS / 2)
            self._visit = visit = Visit(asked["caller"], asked["visit"], devices, asked["first"], orders)
        logging.info("Serving a ComfyUI with %s.", ", ".join(device.name for device in devices))
        with contextlib.suppress(OSError):  # the visit then ends by itself
            answer = {"folder": visit.folder, "address": line.own_address, "stored": self._depot.stored()}
            line.tell(**answer, versions=self._versions)
        visit.run(line, lambda: self._free(visit))

    def _free(self, visit: Visit) -> None:
        if self._visit is visit:
            self._depot.end_visit()
            self._visit = None

    def _hear(self, line: Line, asked: dict[str, Any]) -> None:
        visit = self._own(asked)
        line.tell()
        visit.back.put(line)

    def _store(self, line: Line, asked: dict[str, Any]) -> None:
        visit = self._own(asked)
        for earlier in visit.lines:
            earlier.cut()
        visit.lines = [line]
        self._depot.admit(asked)
        line.tell()
        with self._storing:
            while True:
                self._depot.take_part(line, visit.folder)

    def close(self) -> None:
        if visit := self._visit:
            visit.end("was left, because serve is ending")
            visit.over.wait(ANSWER_SECONDS)
