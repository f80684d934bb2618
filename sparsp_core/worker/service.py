"""The requests that every worker serves, with or without ComfyUI."""

from dataclasses import dataclass
from typing import Any

from sparsp_core.pool.protocol import Request, Reset, serves
from sparsp_core.worker import probes
from sparsp_core.worker.kernel_service import KernelService
from sparsp_core.worker.link import Link
from sparsp_core.worker.link_service import LinkService


@dataclass(frozen=True)
class MeasureSpeeds(Request[dict[str, Any]]):
    """The device's rates."""


@dataclass(frozen=True)
class MeasureMemory(Request[tuple[int, int]]):
    """The device's memory."""


class Service(LinkService, KernelService):
    def __init__(self, link: Link) -> None:
        self.link, self.device = link, link.device

    @serves(Reset)
    def reset(self, _: Reset) -> None:
        self.link.mailbox.clear()

    @serves(MeasureSpeeds)
    def measure_speeds(self, _: MeasureSpeeds) -> dict[str, Any]:
        return {**probes.speeds(self.device), "bf16": probes.has_bf16(self.device)}

    @serves(MeasureMemory)
    def measure_memory(self, _: MeasureMemory) -> tuple[int, int]:
        return probes.memory(self.device)
