"""A VAE on a pool's workers: what it needs of them, how they divide it, and the requests that decode with it."""

import collections
import contextlib
import logging
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsp_core import comfy_compat, disk_cache
from sparsp_core.engine.handle import PoolHandle
from sparsp_core.errors import RequestError, WorkerMemoryError
from sparsp_core.models import mismatch, registry
from sparsp_core.models.loading import files, vae_config
from sparsp_core.models.mismatch import UnfitVaeError
from sparsp_core.models.vae import LEAST_ROWS
from sparsp_core.planner import layout
from sparsp_core.planner.memory import NoRoomError
from sparsp_core.planner.work import Card, Decoding
from sparsp_core.pool.devices import Device
from sparsp_core.pool.model_requests import Decode, Problem, TimeDecoder, VaeSplit, ValidateDecoder
from sparsp_core.pool.pool import Pending, Pool
from sparsp_core.weights.requests import Arrange, LoadDecoder

_CACHE = 0.35  # the share of its peak memory that a decoder keeps, if it carries a cache between pieces
_CARRIED_LATENTS = 5  # with more latents, such a decoder needs no more memory
REQUESTS = (LoadDecoder, ValidateDecoder, TimeDecoder, Decode)

_failures: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()  # by the VAE's network


@contextlib.contextmanager
def left_to_host(vae: Any, error: RequestError) -> Iterator[UnfitVaeError]:
    """Keep a VAE that failed on a worker from the workers: in this block, and for good if it would fail again."""
    logging.warning(mismatch.LOGGED, exc_info=error)
    _failures[vae.first_stage_model] = str(unfit := mismatch.of_vae(error))
    try:
        yield unfit
    finally:
        if not mismatch.is_lasting(error):
            del _failures[vae.first_stage_model]


def _validate(pool: Pool, request: ValidateDecoder) -> Problem | None:
    """Validates a divided decode and returns the first problem. A worker left waiting for edges is told to give up."""
    pending = pool.submit(request.split.workers, request)
    while not pending.done and not any(pending.replies.values()):
        pool.pump()
    if not pending.done:
        pool.void(spare=Arrange)
    return next(filter(None, pending.replies.values()), None)


class ParallelVae:
    """A VAE divided among workers, for latents of this `shape`. Raises UnfitVaeError if workers cannot run it."""

    @mismatch.raised_as(mismatch.of_vae)
    def __init__(self, vae: Any, shape: Sequence[int]) -> None:
        self._vae, self._shape = vae, tuple(shape)
        self._network: Any = getattr(vae, "first_stage_model", None)  # another pack's VAE need only have `decode`
        if not (adapter := registry.vae_adapter_of(self._network)):
            raise UnfitVaeError("is not of a kind that SparSP can divide")
        if self._network in _failures:
            raise UnfitVaeError(_failures[self._network])
        if len(shape) != 5 or not all(shape):
            raise UnfitVaeError("was not given the latents of a video")
        self.adapter, self._build_config = adapter, vae_config.describe(vae)
        self.carries, self._layers = adapter.carries(self._network), adapter.layers(self._network)
        self._units, self._least = (shape[3], LEAST_ROWS) if self._layers is None else (len(self._layers), 1)
        self.most = max(1, self._units // self._least)

    @mismatch.raised_as(mismatch.of_vae)
    def needs(self, latents: int) -> Decoding:
        """Returns the memory that decoding needs when it is given so many `latents` at a time."""
        vae, (batch, channels, length, *cells) = self._vae, self._shape
        piece = (1, channels, min(length, _CARRIED_LATENTS if self.carries else latents), *cells)
        peak = self.adapter.memory_scale(self._network) * vae.memory_used_decode(piece, vae.vae_dtype)
        tensors = [t for _, state in vae_config.states(self._network) for t in state.values() if isinstance(t, Tensor)]
        weights, kept = sum(tensor.nbytes for tensor in tensors), _CACHE * peak * self.carries
        if self._layers is not None:
            return Decoding(whole=int(peak), memory=weights, most=self.most)
        return Decoding(whole=weights, memory=int(batch * kept), passing=int(peak - kept), most=self.most)

    def divide(self, needs: Decoding, cards: Sequence[Card], workers: Sequence[int]) -> dict[int, range]:
        work = layout.Divisible(self._units, self._least, needs.whole, needs.memory + needs.passing)
        return layout.divide(work, cards, workers)

    def split(self, parts: Mapping[int, range], handle: PoolHandle) -> VaeSplit:
        """Returns the `VaeSplit` for these parts. A bf16 VAE runs in fp32 if one of the cards has no bf16."""
        bf16 = all(handle.started.speeds.by_worker[worker]["bf16"] for worker in parts)
        dtype = self._vae.vae_dtype if self._vae.vae_dtype != torch.bfloat16 or bf16 else torch.float32
        return VaeSplit(workers=tuple(parts), cuts=(0, *(part.stop for part in parts.values())), dtype=dtype)

    def load(self, handle: PoolHandle, workers: Sequence[int]) -> None:
        """Loads the decoder on these workers' machine and validates it on two. Raises UnfitVaeError if that fails."""
        trying, network = workers[:2], self._network
        source = (weakref.ref(network), self._build_config, files.of_weights(self._vae.patcher))
        states = mismatch.raised_as(mismatch.of_vae)(lambda: dict(vae_config.states(network)))
        try:
            stored = handle.store.provide_vae(source, self._build_config, states, handle.pool.devices[workers[0]].place)
        except NoRoomError as error:
            raise UnfitVaeError(str(error)) from None
        if len(trying) not in stored.problems:
            parts = {worker: range(n * self._least, (n + 1) * self._least) for n, worker in enumerate(trying)}
            shape = (1, self._shape[1], self.adapter.shortest, len(trying) * LEAST_ROWS, LEAST_ROWS)
            stored.problems[len(trying)] = _validate(handle.pool, ValidateDecoder(self.split(parts, handle), shape))
        if problem := stored.problems[len(trying)]:
            raise UnfitVaeError(problem.cause)

    def timing_key(self, devices: Sequence[Device]) -> str:
        """All that a decode's speed on these devices depends on."""
        where = [(device.place, device.uuid or "cpu") for device in devices]
        versions = f"torch {torch.__version__}, ComfyUI {comfy_compat.version()}"
        return f"decode {self._build_config} {self._vae.vae_dtype} {self._shape[3:]} on {where}, {versions}"

    def _seconds(self, handle: PoolHandle, parts: Mapping[int, range]) -> float:
        key = f"{self.timing_key([handle.pool.devices[worker] for worker in parts])} {[*parts.values()]}"
        if (seconds := disk_cache.load(key)) is None:
            shape = (1, self._shape[1], self.adapter.shortest, *self._shape[3:])
            seconds = max(handle.pool.call(parts, TimeDecoder(self.split(parts, handle), shape)))
            disk_cache.store(key, seconds)
        return self._shape[0] * seconds

    def seconds(
        self, handle: PoolHandle, parts: Mapping[int, range], alone: Mapping[int, range] | None
    ) -> tuple[float, float]:
        """Seconds for one latent of each video at the real size: in these `parts`, and on one worker `alone`.

        A band can take another kernel than the whole picture, so neither follows from the other. Times stay on disk.
        """
        divided = self._seconds(handle, parts)
        try:
            return divided, self._seconds(handle, alone) if alone else math.inf
        except WorkerMemoryError:
            handle.pool.void(spare=Arrange)
            return divided, math.inf


class DecodeRequests:
    """One decode's requests, and their replies in order. `lags` is as in `Request.lag`."""

    def __init__(self, pool: Pool, split: VaeSplit, raw: bool, lags: dict[int, int] | None = None) -> None:
        self._pool, self._split, self._raw, self._lags = pool, split, raw, lags
        self._random_state = torch.get_rng_state()
        self._open: collections.deque[Pending[Tensor | None]] = collections.deque()

    def __len__(self) -> int:
        return len(self._open)

    def send(self, latents: Tensor, last: bool, keep: tuple[int, int] | None = None) -> None:
        common: dict[str, Any] = {"split": self._split, "raw": self._raw, "random_state": self._random_state}
        request = Decode(latents=latents, last=last, keep=keep, lags=self._lags, **common)
        self._open.append(self._pool.submit(self._split.workers, request))

    def answered(self) -> list[list[Tensor]]:
        """Takes the replies that have come, and returns the bands, top to bottom, of each that has frames."""
        found = []
        while self._open and self._open[0].done:
            replies = self._open.popleft().replies
            found.append([band for band in map(replies.get, self._split.workers) if band is not None])
        return [bands for bands in found if bands]
