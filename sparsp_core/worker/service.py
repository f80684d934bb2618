"""The requests that every worker serves, with or without ComfyUI."""

import gc
from typing import Any

import torch

from sparsp_core.attention.benchmark import time_pattern
from sparsp_core.attention.exchanges.call import Dense, sdpa
from sparsp_core.attention.kernels import choice
from sparsp_core.attention.kernels.dense import choose_operator
from sparsp_core.attention.patterns import Radial, Sol
from sparsp_core.pool.requests import (
    ChooseKernel,
    KernelTiming,
    MeasureMemory,
    MeasureSpeeds,
    Memory,
    Reset,
    ShareMemory,
    TimePattern,
    serves,
)
from sparsp_core.transport.link import Link
from sparsp_core.weights.hardware import hardware_of
from sparsp_core.worker import probes
from sparsp_core.worker.link_service import LinkService


class KernelService:
    device: torch.device

    def dense_attention(self) -> Dense:
        """Returns the attention that a model call on this worker would use in place of a sparse pattern."""
        return sdpa

    def dense_name(self) -> str:
        """Returns a name that tells one `dense_attention` from another, for the user and for the timings on disk."""
        return "SDPA"

    @serves(ChooseKernel)
    def choose_kernel(self, request: ChooseKernel) -> tuple[str, str]:
        heads = self.device, request.dtype, request.width
        chosen = choice.choose(*heads, Radial(0.2, True))
        if self.device.type != "cuda":
            return chosen.name, chosen.reason
        sol = choice.for_sol(*heads)
        return chosen.name, (
            f"{chosen.reason}. For sol, {sol if isinstance(sol, str) else sol.reason}. "
            f"For dense parts, {choose_operator(*heads)[1]}"
        )

    @serves(TimePattern)
    def time_pattern(self, request: TimePattern) -> KernelTiming:
        pattern, heads = request.pattern, (self.device, request.dtype, request.width)
        chosen, missing = choice.choose(*heads, pattern), {}
        if self.device.type != "cuda":
            return KernelTiming(chosen.name, {}, self.dense_name(), None)
        if isinstance(pattern, Sol) and isinstance(why := choice.for_sol(*heads), str):
            missing["comfy-kitchen"] = why
        if chosen.without_triton:
            missing["triton"] = chosen.without_triton
        dense = self.dense_attention(), self.dense_name()
        timing = time_pattern(
            pattern, request.grid, request.heads, request.width, request.dtype, self.device, chosen, *dense
        )
        return KernelTiming(chosen.name, missing, self.dense_name(), timing)


class Service(LinkService, KernelService):
    def __init__(self, link: Link) -> None:
        self.link, self.device, self.hardware = link, link.device, hardware_of(link.device)
        self._memory_share: int | None = None

    def cap_memory(self) -> None:
        """Caps the worker's memory. It runs before each request, as others take and free the card's at any time."""
        self.hardware.cap(self._memory_share)

    def release(self) -> None:
        gc.collect()
        self.hardware.release()

    def recover(self) -> None:
        """Frees the card's memory after a request has run out of it."""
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
