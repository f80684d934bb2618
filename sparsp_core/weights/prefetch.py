"""Fetches each part of the weights to the card on a background thread, ahead of its use and behind the compute."""

import collections
import concurrent.futures
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future

from torch import Tensor

from sparsp_core.transport.link import Link
from sparsp_core.weights.residency import Offloader, Residency
from sparsp_core.weights.shared import PartState, aligned

_CHECK_SECONDS = 0.1


class Prefetcher:
    """Provides the weights for one model call, whose `layers` must be used in their order.

    While it is open, the parts outside the layers are in place.
    """

    def __init__(self, residency: Residency, offloader: Offloader, layers: Sequence[int], link: Link) -> None:
        self._residency, self._offloader, self._link, self._hardware = residency, offloader, link, residency.hardware
        self._layers = layers
        self._targets: dict[int, Tensor] = {}  # for each part that has to be fetched
        self._waiting: collections.deque[int] = collections.deque()
        self._fetches: dict[int, Future[None]] = {}
        self._taken: set[int] = set()  # the ids of the slots whose layer has not been used yet
        self._closed = threading.Event()

    def __enter__(self) -> "Prefetcher":
        offloader, residency = self._offloader, self._residency
        self._link.meter.counts["fetched_bytes"] += 0  # so that every report has it
        try:
            if self._hardware.separate:
                parts = [offloader.core, offloader.loose, *self._layers]
                missing = [part for part in parts if part in offloader.kept and part not in offloader.resident]
                streamed = [layer for layer in self._layers if layer not in offloader.kept]
                slots = residency.slots() if streamed else []
                self._targets = {part: residency.allocate(offloader.size([part])) for part in missing}
                self._targets |= {layer: slots[turn % len(slots)] for turn, layer in enumerate(streamed)}
                self._waiting.extend(part for part in parts if part in self._targets)
                self._link.meter.counts["uploads"] += bool(missing)
                self._fetch_ahead()
            self._bring(offloader.core)
            self._bring(offloader.loose)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        concurrent.futures.wait(self._fetches.values())
        self._targets.clear()

    @property
    def holds_two_layers(self) -> bool:
        """Whether a layer can be brought while the one before it is still in use."""
        slots = [id(self._targets[layer]) for layer in self._layers if layer in self._targets]
        return all(a != b for a, b in itertools.pairwise(slots))

    @contextlib.contextmanager
    def layer(self, index: int) -> Iterator[None]:
        self._bring(index)
        yield
        if index in self._targets:
            self._taken.discard(id(self._targets[index]))
            self._fetch_ahead()

    def _fetch_ahead(self) -> None:
        while self._waiting and id(target := self._targets[self._waiting[0]]) not in self._taken:
            self._taken.add(id(target))
            part = self._waiting.popleft()
            # Queued kernels may still read the target: it held an earlier layer, or activations that were freed.
            self._fetches[part] = self._residency.fetcher.submit(self._fetch, part, target, self._hardware.mark())

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise CancelledError

    def _fetch(self, part: int, target: Tensor, await_free: Callable[[], None]) -> None:
        self._check_open()
        self._offloader.weights.await_state(part, PartState.FINAL, self._check_open)
        with self._hardware.aside():
            pieces, pairs, end = self._offloader.weights.pieces(part), [], 0
            for piece in pieces:
                pairs.append((target[end : end + len(piece)], piece))
                end += aligned(len(piece))
            self._residency.pin(self._offloader, part, pieces[0])
            await_free()
            self._hardware.copy(pairs)

    def _bring(self, part: int) -> None:
        offloader, link, fetch = self._offloader, self._link, self._fetches.get(part)
        if late := not (fetch.done() if fetch else offloader.weights.state(part) == PartState.FINAL):
            link.meter.enter("transfer")
        offloader.weights.await_state(part, PartState.FINAL, link.check)
        if fetch:
            while concurrent.futures.wait([fetch], _CHECK_SECONDS).not_done:
                link.check()
            fetch.result()
            link.meter.counts["fetched_bytes"] += offloader.size([part])
            if part in offloader.kept:
                offloader.resident[part] = self._targets[part]
        if late:
            link.meter.enter("compute")
        offloader.bind(part, self._targets[part] if fetch else offloader.resident.get(part))
