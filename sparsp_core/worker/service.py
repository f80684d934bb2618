"""The requests that every worker serves, with or without ComfyUI."""

import gc
from dataclasses import dataclass
from typing import Any

from sparsp_core.pool.protocol import Request, Reset, serves
from sparsp_core.worker import probes
from sparsp_core.worker.hardware import Memory, hardware_of
from sparsp_core.worker.kernel_service import KernelService
from sparsp_core.worker.link import Link
from sparsp_core.worker.link_service import LinkService


@dataclass(frozen=True)
class MeasureSpeeds(Request[dict[str, Any]]):
    """The device's rates."""


@dataclass(frozen=True)
class MeasureMemory(Request[Memory]):
    """The device's memory."""


@dataclass(frozen=True)
class ShareMemory(Request[None]):
    """The most that a worker may hold of a card that it shares with other workers."""

    share: int


class Service(LinkService, KernelService):
    def __init__(self, link: Link) -> None:
        self.link, self.device, self.hardware = link, link.device, hardware_of(link.device)
        self._memory_share: int | None = None

    def cap_memory(self) -> None:
        """Before each request, since ComfyUI and other programs take and free the card's memory at any time."""
        self.hardware.cap(self._memory_share)

    def release(self) -> None:
        gc.collect()
        self.hardware.release()

    def recover(self) -> None:
        """After a request ran out of memory."""
        self.hardware.recover()
        self.release()

    @serves(Reset)
    def reset(self, _: Reset) -> None:
        self.link.mailbox.clear()

    @serves(MeasureSpeeds)
    def measure_speeds(self, _: MeasureSpeeds) -> dict[str, Any]:
        facts = {"bf16": probes.has_bf16(self.device), "upload_bytes": probes.upload_rate(self.hardware)}
        return probes.speeds(self.device) | facts

    @serves(MeasureMemory)
    def measure_memory(self, _: MeasureMemory) -> Memory:
        return self.hardware.memory()

    @serves(ShareMemory)
    def share_memory(self, request: ShareMemory) -> None:
        self._memory_share = request.share
        self.cap_memory()
