"""The requests that a worker serves with ComfyUI's modules."""

import gc
from typing import Any

import torch

from sparsp_core.attention.cache import FeatureCache
from sparsp_core.host.bootstrap import import_comfy
from sparsp_core.pool.job import Job
from sparsp_core.pool.link import Link
from sparsp_core.pool.service import Service


class ComfyService(Service):
    """`room` is the memory that the current run leaves for weights. Models take turns in it, oldest out first."""

    def __init__(self, link: Link, folder: str, flags: dict[str, Any]) -> None:
        super().__init__(link)
        import_comfy(folder, {**flags, "cpu": self.device.type == "cpu"})
        import comfy.model_management

        from sparsp_core.host.worker import build, decoder

        getattr(comfy.model_management, "set_cudnn_benchmark", lambda: None)()  # newer hosts leave it to main.py
        gc.freeze()  # or every collection would walk through all of ComfyUI's modules
        self._build, self._decoding = build, decoder
        self._shares: dict[str, build.Share] = {}
        self._decoder: decoder.CarriedDecoder | None = None
        self._cache = FeatureCache()
        self._budgets: dict[str, int] = {}  # of the models that are on the device, least recently used first
        self._room = 0
        self._used: set[str] = set()  # the models of the current run

    def reset(self) -> None:
        super().reset()
        self._cache.clear()
        if self._decoder:
            self._decoder.restart()

    def begin(self, trace: bool) -> None:
        super().begin(trace)
        self._used.clear()

    def _release(self) -> None:
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _evict(self, needed: int) -> None:
        while self._budgets and sum(self._budgets.values()) + needed > self._room:
            oldest = next(iter(self._budgets))
            self._shares[oldest].patcher.detach()
            del self._budgets[oldest]

    def make_room(self, room: int) -> None:
        self._room = room
        self._evict(0)

    def vacate(self) -> None:
        """Move everything off the device, into this process's RAM."""
        self.make_room(0)
        if self._decoder:
            self._decoder.offload()
        self._release()

    def keep_only(self, models: list[str]) -> None:
        self._shares = {name: share for name, share in self._shares.items() if name in models}
        self._budgets = {name: budget for name, budget in self._budgets.items() if name in models}
        self._release()

    def build(self, model: str, blueprint: dict[str, Any], layers: tuple[int, int], size: int) -> None:
        self._evict(min(size, self._room))
        self._shares[model] = self._build.Share(blueprint, range(*layers))

    def add_weights(self, model: str, weights: dict[str, dict[str, Any]]) -> None:
        self._shares[model].add(weights)

    def seal(self, model: str) -> None:
        self._shares[model].seal(self.device)
        self._bring(model)

    def _bring(self, model: str) -> Any:
        """Put a model on the device. ComfyUI's own offloading serves whatever does not fit."""
        share = self._shares[model]
        budget = min(share.patcher.model_size(), self._room)
        if self._budgets.pop(model, None) != budget:
            self._evict(budget)
            share.patcher.partially_load(self.device, budget + 1 - share.patcher.loaded_size())
            self.link.meter.counts["uploads"] += 1
        self._budgets[model] = budget
        self._used.add(model)
        held = (self._shares[name].patcher.loaded_size() for name in self._used & self._budgets.keys())
        self.link.meter.counts["weight_bytes"] = sum(held)
        return share.stage

    def forward(self, job: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
        order = Job.from_plain(job)
        self.link.meter.label = order.label
        return self._bring(order.model).run(order, inputs, self.link, self._cache)

    def call(self, model: str, method: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return getattr(self._bring(model).network, method)(*args, **kwargs)

    def load_decoder(self, weights: dict[str, torch.Tensor] | None, dtype: torch.dtype) -> None:
        self._decoder = None
        self._release()
        if weights:
            self._decoder = self._decoding.CarriedDecoder(weights, dtype, self.device)

    def time_decoder(self, channels: int, cells: tuple[int, int]) -> float:
        assert self._decoder
        return self._decoder.seconds_per_latent(channels, cells, self.link.check)

    def decode(self, latents: torch.Tensor, last: bool) -> torch.Tensor | None:
        assert self._decoder
        return self._decoder.decode(latents, last, self.link.check)
