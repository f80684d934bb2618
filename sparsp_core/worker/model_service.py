"""A pool's worker. It serves the requests that run a model and its patches, and those for weights and decoding."""

import contextlib
import gc
import operator
from typing import Any

import comfy.ldm.modules.attention
from torch import Tensor

from sparsp_core import backend_flags, comfy_compat
from sparsp_core.attention.cache import FeatureCache
from sparsp_core.attention.exchanges.call import Dense
from sparsp_core.models.loading.arithmetic import adopt
from sparsp_core.pool import model_requests as requests
from sparsp_core.pool.model_requests import Outcome, Problem
from sparsp_core.pool.requests import Reset, serves
from sparsp_core.transport.link import Link
from sparsp_core.worker.applied_patches import AppliedPatches
from sparsp_core.worker.decode_service import DecodeService
from sparsp_core.worker.dense_attention import DenseAttention, time_override
from sparsp_core.worker.frame_service import FrameService
from sparsp_core.worker.network_state import NetworkState
from sparsp_core.worker.validation import validator
from sparsp_core.worker.weight_service import WeightService


class ModelService(WeightService, DecodeService, FrameService):
    """Serves model calls, validation, weights and decoding. It adopts the `arithmetic` of ComfyUI's own card."""

    def __init__(self, link: Link, arithmetic: dict[str, Any]) -> None:
        super().__init__(link)
        self._lacking = sorted(adopt(arithmetic))
        comfy_compat.set_cudnn_benchmark()
        gc.freeze()  # or every collection would walk through all of ComfyUI's modules
        self._dense, self._cache = DenseAttention(), FeatureCache()
        self._versions: dict[int, AppliedPatches] = {}
        self._patch_tensors: dict[int, Tensor] = {}

    def reset(self, request: Reset) -> None:
        self._cache.clear()
        for share in self.shares.values():
            share.stage.state = NetworkState()
        self._dense, self._versions, self._patch_tensors = DenseAttention(), {}, {}
        super().reset(request)

    def dense_attention(self) -> Dense:
        return self._dense

    def dense_name(self) -> str:
        return self._dense.name or f"ComfyUI's {comfy.ldm.modules.attention.optimized_attention.__name__}"

    @serves(requests.LackingFormats)
    def lacking_formats(self, _: requests.LackingFormats) -> list[str]:
        return self._lacking

    @serves(requests.TimeOverride)
    def time_override(self, request: requests.TimeOverride) -> float:
        self._dense, gain = time_override(request, self.device)
        return gain

    @serves(requests.SendPatches)
    def take_patches(self, request: requests.SendPatches) -> None:
        if not request.version:
            self._versions, self._patch_tensors = {}, {}
        for number, (tensor, on_card) in request.tensors.items():
            self._patch_tensors[number] = tensor.to(self.device) if on_card else tensor
        stage = self.shares[request.model].stage
        self._versions[request.version] = AppliedPatches(request, stage, self._patch_tensors, self.device)

    @serves(requests.SendState)
    def take_state(self, request: requests.SendState) -> None:
        self.shares[request.model].stage.state.take(request, self.device)

    @serves(requests.RunsLayers)
    def runs_layers(self, request: requests.RunsLayers) -> bool | Problem:
        assert request.patching.version is not None
        backend_flags.apply(request.patching.flags)
        with self.prefetching(request.model, ()):
            stage, patches = self.shares[request.model].stage, self._versions[request.patching.version]
            return validator.runs_layers(stage, patches, request)

    @serves(requests.Validate)
    def validate(self, request: requests.Validate) -> tuple[list[Problem], set[str]]:
        backend_flags.apply(request.patching.flags)
        stage, version = self.shares[request.model].stage, request.patching.version
        with self.prefetching(request.model, request.layers) as prefetcher:
            if version is None:
                return validator.of_adapter(stage, request, self.link, prefetcher), set()
            return validator.of_patches(stage, self._versions[version], request, self.link, prefetcher)

    @serves(requests.RunModelCall)
    def run_model_call(self, request: requests.RunModelCall) -> Outcome:
        model, stage = request.model_call.model, self.shares[request.model_call.model].stage
        self.link.meter.label = request.model_call.label
        backend_flags.apply(request.patching.flags if request.patching else {})
        with self.prefetching(model, stage.own) as prefetcher:
            if not request.patching or (version := request.patching.version) is None:
                return stage.run(request, self.link, self._cache, prefetcher, None)
            try:
                with self._versions[version].applied(compiled=True) as patch_set:
                    return stage.run(request, self.link, self._cache, prefetcher, patch_set)
            except Exception as error:
                return Outcome(None, None, (version, validator.patch_problem(error)))
            finally:
                stage.state.forget()

    @serves(requests.CallMethod)
    def call_method(self, request: requests.CallMethod) -> Any:
        network, version = self.shares[request.model].stage.network, request.version
        patches = contextlib.nullcontext() if version is None else self._versions[version].applied(compiled=False)
        with self.prefetching(request.model, ()), patches:
            return operator.attrgetter(request.method)(network)(*request.args, **request.kwargs)
