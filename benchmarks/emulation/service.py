"""A worker on an emulated card. Its entry in a report also has the card's peak, its pinned bytes and its traffic."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.emulation import VARIABLE, Card
from benchmarks.emulation.card import EmulatedCard
from sparsp_core.host.runner import requests as asks
from sparsp_core.host.runner.service import ComfyService
from sparsp_core.parallel.job import Outcome, RunJob
from sparsp_core.worker import probes
from sparsp_core.worker.hardware import Memory
from sparsp_core.worker.link import Link
from sparsp_core.worker.link_service import Begin
from sparsp_core.worker.service import MeasureMemory, MeasureSpeeds


class EmulatedService(ComfyService):
    def __init__(self, link: Link, folder: str, flags: dict[str, Any]) -> None:
        self.link = link
        self._card = EmulatedCard(self._described())
        self._uncounted: set[str] = set()  # GGUF's tensors do not work while operators are counted
        super().__init__(link, folder, flags, self._card)

    def _described(self) -> Card:
        return Card(**json.loads(Path(os.environ[VARIABLE]).read_text())[self.link.mesh.me])

    def measure_speeds(self, request: MeasureSpeeds) -> dict[str, Any]:
        return probes.speeds(self.device) | {"bf16": True, "upload_bytes": self._card.card.upload_bytes}

    def measure_memory(self, request: MeasureMemory) -> Memory:
        self._card.card = self._described()
        self._card.traffic.clear()
        return super().measure_memory(request)

    def hold(self, request: asks.Hold) -> None:
        super().hold(request)
        if request.blueprint["gguf"]:
            self._uncounted.add(request.model)

    def begin(self, request: Begin) -> None:
        super().begin(request)
        self._card.peak = 0

    @contextlib.contextmanager
    def _on_card(self, inputs: Any) -> Iterator[None]:
        self._card.take(leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor))
        receive = self.link.receive

        def onto_card(*args: Any, **kwargs: Any) -> Any:
            self._card.take(tensors := receive(*args, **kwargs))
            return tensors

        with self._card.computing(), mock.patch.object(self.link, "receive", onto_card):
            yield
        figures = {"card_peak_bytes": self._card.peak, "pinned_bytes": self._card.pinned}
        figures |= {name: self._card.traffic[name] for name in ("written_back_bytes", "unfetched_bytes")}
        dict.update(self.link.meter.counts, figures)

    def run_job(self, request: RunJob) -> Outcome:
        with contextlib.nullcontext() if request.job.model in self._uncounted else self._on_card(request.inputs):
            return super().run_job(request)

    def try_patches(self, request: asks.TryPatches) -> list[Any]:
        with self._on_card((request.joint, request.alone)):
            return super().try_patches(request)

    def call(self, request: asks.CallMethod) -> Any:
        with self._on_card(request.args):
            return super().call(request)

    def try_decoder(self, request: asks.TryDecoder) -> str:
        with self._on_card(()):
            return super().try_decoder(request)

    def time_decoder(self, request: asks.TimeDecoder) -> tuple[float, float]:
        with self._on_card(()):
            return super().time_decoder(request)

    def decode(self, request: asks.Decode) -> torch.Tensor | None:
        with self._on_card(request.latents):
            return super().decode(request)
