"""The requests that a worker serves with ComfyUI's modules."""

import gc
from typing import Any

import torch

from sparsp_core.attention.cache import FeatureCache
from sparsp_core.host.bootstrap import import_comfy
from sparsp_core.host.runner import requests as asks
from sparsp_core.parallel.job import Outcome, RunJob
from sparsp_core.pool.protocol import Reset, serves
from sparsp_core.worker.link import Link
from sparsp_core.worker.link_service import Begin
from sparsp_core.worker.service import Service


class ComfyService(Service):
    """`room` is the memory that the current run leaves for weights. Models take turns in it, oldest out first."""

    def __init__(self, link: Link, folder: str, flags: dict[str, Any]) -> None:
        super().__init__(link)
        import_comfy(folder, {**flags, "cpu": self.device.type == "cpu"})
        import comfy.model_management

        from sparsp_core.host.runner import build, decoder

        getattr(comfy.model_management, "set_cudnn_benchmark", lambda: None)()  # newer hosts leave it to main.py
        gc.freeze()  # or every collection would walk through all of ComfyUI's modules
        self._build, self._decoding = build, decoder
        self._shares: dict[str, build.Share] = {}
        self._decoder: decoder.CarriedDecoder | None = None
        self._cache = FeatureCache()
        self._budgets: dict[str, int] = {}  # of the models that are on the device, least recently used first
        self._room = 0
        self._used: set[str] = set()  # the models of the current run

    def reset(self, request: Reset) -> None:
        super().reset(request)
        self._cache.clear()
        if self._decoder:
            self._decoder.restart()

    def begin(self, request: Begin) -> None:
        super().begin(request)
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

    @serves(asks.MakeRoom)
    def make_room(self, request: asks.MakeRoom) -> None:
        room = request.room
        self._room = room
        self._evict(0)

    @serves(asks.Vacate)
    def vacate(self, request: asks.Vacate) -> None:
        """Move everything off the device, into this process's RAM."""
        self.make_room(asks.MakeRoom(0))
        if self._decoder:
            self._decoder.offload()
        self._release()

    @serves(asks.KeepOnly)
    def keep_only(self, request: asks.KeepOnly) -> None:
        models = request.models
        self._shares = {name: share for name, share in self._shares.items() if name in models}
        self._budgets = {name: budget for name, budget in self._budgets.items() if name in models}
        self._release()

    @serves(asks.Build)
    def build(self, request: asks.Build) -> None:
        model, blueprint, layers, size = request.model, request.blueprint, request.layers, request.size
        self._evict(min(size, self._room))
        self._shares[model] = self._build.Share(blueprint, range(*layers))

    @serves(asks.AddWeights)
    def add_weights(self, request: asks.AddWeights) -> None:
        model, weights = request.model, request.weights
        self._shares[model].add(weights)

    @serves(asks.Seal)
    def seal(self, request: asks.Seal) -> None:
        model = request.model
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

    @serves(RunJob)
    def run_job(self, request: RunJob) -> Outcome:
        order, inputs = request.job, request.inputs
        self.link.meter.label = order.label
        return self._bring(order.model).run(order, inputs, self.link, self._cache)

    @serves(asks.CallMethod)
    def call(self, request: asks.CallMethod) -> Any:
        model, method, args, kwargs = request.model, request.method, request.args, request.kwargs
        return getattr(self._bring(model).network, method)(*args, **kwargs)

    @serves(asks.LoadDecoder)
    def load_decoder(self, request: asks.LoadDecoder) -> None:
        weights, dtype = request.weights, request.dtype
        self._decoder = None
        self._release()
        if weights:
            self._decoder = self._decoding.CarriedDecoder(weights, dtype, self.device)

    @serves(asks.TimeDecoder)
    def time_decoder(self, request: asks.TimeDecoder) -> float:
        channels, cells = request.channels, request.cells
        assert self._decoder
        return self._decoder.seconds_per_latent(channels, cells, self.link.check)

    @serves(asks.Decode)
    def decode(self, request: asks.Decode) -> torch.Tensor | None:
        latents, last = request.latents, request.last
        assert self._decoder
        return self._decoder.decode(latents, last, self.link.check)
