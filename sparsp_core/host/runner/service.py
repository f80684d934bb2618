"""The requests that a worker serves with ComfyUI's modules."""

import concurrent.futures
import contextlib
import functools
import gc
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from sparsp_core.attention.cache import FeatureCache
from sparsp_core.attention.exchanges.call import Dense
from sparsp_core.host.bootstrap import import_comfy
from sparsp_core.host.runner import requests as asks
from sparsp_core.parallel.job import Outcome, Problem, RunJob
from sparsp_core.pool.protocol import Reset, serves
from sparsp_core.transport.master import Master
from sparsp_core.worker import failure, switches
from sparsp_core.worker.feed import Feed
from sparsp_core.worker.link import Link
from sparsp_core.worker.out_of_memory import is_out_of_memory
from sparsp_core.worker.residency import Residency, Shelf
from sparsp_core.worker.service import Service


def _problem(error: Exception) -> Problem:
    """What went wrong with a patch in place costs the layout, and never the pool."""
    from sparsp_core.host.runner.carried import StateError
    from sparsp_core.host.runner.stage import AroundError

    if is_out_of_memory(error):
        raise error
    if isinstance(error, StateError):
        return Problem("unfit", str(error))
    if isinstance(error, AroundError):
        return Problem("whole", "goes around the attention function")
    logging.info("A patch failed on a worker.", exc_info=error)
    return Problem("whole", f"failed on a worker ({type(error).__name__}: {str(error).partition(chr(10))[0]})")


class ComfyService(Service):
    def __init__(self, link: Link, folder: str, flags: dict[str, Any], arithmetic: dict[str, Any]) -> None:
        super().__init__(link)
        import_comfy(folder, {**flags, "cpu": self.device.type == "cpu"})
        import comfy.ldm.modules.attention
        import comfy.model_management

        from sparsp_core.host.arithmetic import adopt
        from sparsp_core.host.runner import build, decoder, merging, own_attention

        self._lacking = sorted(adopt(arithmetic))
        getattr(comfy.model_management, "set_cudnn_benchmark", lambda: None)()  # newer hosts leave it to main.py
        gc.freeze()  # or every collection would walk through all of ComfyUI's modules
        self._build, self._decoding, self._merging = build, decoder, merging
        self._drop_cast_buffers = getattr(
            comfy.model_management, "reset_cast_buffers", lambda: None
        )  # for weights in RAM
        self._attention = comfy.ldm.modules.attention
        self._timing, self._dense = own_attention, own_attention.DenseAttention()
        self._shares: dict[str, build.Share] = {}
        self._residency = Residency(self.hardware)
        self._used: list[str] = []  # the models of the current run
        self._cramped = False  # whether merging must not take memory beside a job
        self._merger = concurrent.futures.ThreadPoolExecutor(1, "sparsp-merge")
        self._merges: dict[str, tuple[merging.Merging, concurrent.futures.Future[None]]] = {}
        self._decoder: decoder.Decoder | None = None
        self._cache = FeatureCache()
        self._editions: dict[int, Any] = {}
        self._patch_tensors: dict[int, Tensor] = {}

    def reset(self, request: Reset) -> None:
        super().reset(request)
        self._cache.clear()
        self._dense = self._timing.DenseAttention()
        self._editions, self._patch_tensors = {}, {}
        if self._decoder:
            self._decoder.leave()

    def dense_attention(self) -> Dense:
        return self._dense

    def dense_name(self) -> str:
        return self._dense.name or f"ComfyUI's {self._attention.optimized_attention.__name__}"

    @serves(asks.LackingFormats)
    def lacking_formats(self, _: asks.LackingFormats) -> list[str]:
        return self._lacking

    @serves(asks.TimeOverride)
    def time_override(self, request: asks.TimeOverride) -> float:
        self._dense, gain = self._timing.timed(request, self.device)
        return gain

    def _let_go(self, model: str) -> None:
        if self._shares.pop(model, None):
            self._residency.remove(model)

    @serves(asks.Hold)
    def hold(self, request: asks.Hold) -> None:
        self._let_go(request.model)
        if request.layers:
            layers = range(*request.layers)
            share = self._build.Share(request.blueprint, layers, request.dynamic, self.device)
            self._residency.shelves[request.model] = Shelf(request.contents.open(), layers, share)
            self._shares[request.model] = share

    @serves(asks.Merge)
    def merge(self, request: asks.Merge) -> None:
        master, blank = self._residency.shelves[request.model].master, self._shares[request.model].blank
        assert isinstance(master, Master)  # only workers on ComfyUI's own machine merge
        merging = self._merging.Merging(master, Master(request.patches), blank, request.dtype, self.hardware)
        fail = functools.partial(failure.report, self.link, request=self.link.request)
        self._merges[request.model] = merging, self._merger.submit(merging.run, request.parts, fail)

    @serves(asks.KeepOnly)
    def keep_only(self, request: asks.KeepOnly) -> None:
        ending = [self._merges.pop(model) for model in self._merges.keys() - request.models]
        for merging, _ in ending:
            merging.stopped.set()
        concurrent.futures.wait([done for _, done in ending])
        for model in self._shares.keys() - request.models:
            self._let_go(model)
        self.release()

    @serves(asks.Arrange)
    def arrange(self, request: asks.Arrange) -> None:
        self._used, self._cramped = request.models, not request.room
        self._residency.arrange(request.models, request.room, request.pin_budget)

    @serves(asks.Vacate)
    def vacate(self, _: asks.Vacate) -> None:
        self._residency.vacate()
        self._drop_cast_buffers()
        self.hardware.release()

    @contextlib.contextmanager
    def _feed(self, model: str, layers: Sequence[int]) -> Iterator[Feed]:
        while self._cramped and concurrent.futures.wait([done for _, done in self._merges.values()], 0.1).not_done:
            self.link.check()
        with Feed(self._residency, self._residency.shelves[model], layers, self.link) as feed:
            yield feed
        self.link.meter.counts["weight_bytes"] = self._residency.resident_bytes(self._used)

    @serves(asks.Carry)
    def carry(self, request: asks.Carry) -> None:
        from sparsp_core.host.runner.carried import Carried

        if not request.edition:
            self._editions, self._patch_tensors = {}, {}
        for number, (tensor, on_card) in request.tensors.items():
            self._patch_tensors[number] = tensor.to(self.device) if on_card else tensor
        stage = self._shares[request.model].stage
        self._editions[request.edition] = Carried(request, stage, self._patch_tensors, self.device)

    @serves(asks.TryPatches)
    def try_patches(self, request: asks.TryPatches) -> tuple[list[Problem], set[str]]:
        from sparsp_core.patches import validate_forward
        from sparsp_core.patches.validate_layers import LayerValidation

        switches.apply(request.patching.switches)
        assert request.patching.edition is not None
        stage, carried = self._shares[request.model].stage, self._editions[request.patching.edition]
        with self._feed(request.model, request.layers) as feed:
            try:
                with carried.applied(compiled=False):
                    if request.outside and (problem := validate_forward.of_patches(stage, carried, request)):
                        return [problem], set()
                    layers = LayerValidation(stage, carried, request, self.link, feed)
                    return layers.run(), layers.proven
            except Exception as error:
                return [_problem(error)], set()

    @serves(RunJob)
    def run_job(self, request: RunJob) -> Outcome:
        job, stage = request.job, self._shares[request.job.model].stage
        self.link.meter.label = job.label
        switches.apply(request.patching.switches if request.patching else {})
        with self._feed(job.model, stage.own) as feed:
            if not request.patching or (edition := request.patching.edition) is None:
                return stage.run(request, self.link, self._cache, feed, None)
            try:
                with self._editions[edition].applied(compiled=True) as parcel:
                    return stage.run(request, self.link, self._cache, feed, parcel)
            except Exception as error:
                return Outcome(None, None, (edition, _problem(error)))

    @serves(asks.CallMethod)
    def call(self, request: asks.CallMethod) -> Any:
        with self._feed(request.model, ()):
            return getattr(self._shares[request.model].stage.network, request.method)(*request.args, **request.kwargs)

    @serves(asks.LoadDecoder)
    def load_decoder(self, request: asks.LoadDecoder) -> None:
        self._decoder = None
        self.release()
        if request.contents:
            self._decoder = self._decoding.Decoder(request.blueprint, request.contents.open(), self.link, self.hardware)

    @serves(asks.TryDecoder)
    def try_decoder(self, request: asks.TryDecoder) -> str:
        assert self._decoder
        return self._decoder.trial(request.split, request.shape)

    @serves(asks.TimeDecoder)
    def time_decoder(self, request: asks.TimeDecoder) -> tuple[float, float]:
        assert self._decoder
        return self._decoder.seconds(request.split, request.shape)

    @serves(asks.Decode)
    def decode(self, request: asks.Decode) -> Tensor | None:
        assert self._decoder
        return self._decoder.decode(request)
