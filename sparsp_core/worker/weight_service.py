"""The requests that load models' weights on a worker, merge their LoRAs and move them to and from the card."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Iterator, Sequence

from sparsp_core import comfy_compat
from sparsp_core.pool.requests import serves
from sparsp_core.transport.link import Link
from sparsp_core.weights import requests
from sparsp_core.weights.prefetch import Prefetcher
from sparsp_core.weights.residency import Offloader, Residency
from sparsp_core.weights.shared import SharedWeights
from sparsp_core.worker import loop
from sparsp_core.worker.build import Share
from sparsp_core.worker.merging import Merging
from sparsp_core.worker.service import Service


class WeightService(Service):
    """Serves the requests for weights. `shares` has this worker's part of each loaded model, by the model's key."""

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.shares: dict[str, Share] = {}
        self._residency = Residency(self.hardware)
        self._used: list[str] = []  # the models of the current run
        self._cramped = False  # whether merging must not take memory beside a model call
        self._merger = concurrent.futures.ThreadPoolExecutor(1, "sparsp-merge")
        self._merges: dict[str, tuple[Merging, concurrent.futures.Future[None]]] = {}

    def _unload(self, model: str) -> None:
        if self.shares.pop(model, None):
            self._residency.remove(model)

    @serves(requests.LoadModel)
    def load_model(self, request: requests.LoadModel) -> None:
        self._unload(request.model)
        if request.layers:
            layers = range(*request.layers)
            share = Share(request.build_config, layers, request.dynamic, self.device)
            self._residency.offloaders[request.model] = Offloader(request.contents.open(), layers, share)
            self.shares[request.model] = share

    @serves(requests.Merge)
    def merge(self, request: requests.Merge) -> None:
        weights, blank = self._residency.offloaders[request.model].weights, self.shares[request.model].blank
        assert isinstance(weights, SharedWeights)  # only workers on ComfyUI's own machine merge
        merging = Merging(weights, SharedWeights(request.patches), blank, request.dtype, self.hardware)
        fail = functools.partial(loop.report, self.link, request=self.link.request)
        self._merges[request.model] = merging, self._merger.submit(merging.run, request.parts, fail)

    @serves(requests.KeepOnly)
    def keep_only(self, request: requests.KeepOnly) -> None:
        ending = [self._merges.pop(model) for model in self._merges.keys() - request.models]
        for merging, _ in ending:
            merging.stopped.set()
        concurrent.futures.wait([done for _, done in ending])
        for model in self.shares.keys() - request.models:
            self._unload(model)
        self.release()

    @serves(requests.Arrange)
    def arrange(self, request: requests.Arrange) -> None:
        self._used, self._cramped = request.models, not request.room
        self._residency.arrange(request.models, request.room, request.pin_budget)

    @serves(requests.Offload)
    def offload(self, _: requests.Offload) -> None:
        self._residency.offload()
        comfy_compat.drop_cast_buffers()
        self.hardware.release()

    @contextlib.contextmanager
    def prefetching(self, model: str, layers: Sequence[int]) -> Iterator[Prefetcher]:
        """Bring these layers to the card in turn, for one request."""
        while self._cramped and concurrent.futures.wait([done for _, done in self._merges.values()], 0.1).not_done:
            self.link.check()
        with Prefetcher(self._residency, self._residency.offloaders[model], layers, self.link) as prefetcher:
            yield prefetcher
        self.link.meter.counts["weight_bytes"] = self._residency.resident_bytes(self._used)
