"""The frames of ComfyUI's VAE Decode, made on the pool: for SparSP VAE Decode, and for the switch."""

import copy
import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import comfy.model_management as memory
import comfy.utils
import torch
from torch import Tensor

from sparsp_core import comfy_compat, disk_cache
from sparsp_core.engine import pools
from sparsp_core.engine.decoding import tiled
from sparsp_core.engine.decoding.parallel_vae import DecodeRequests, ParallelVae, left_to_host
from sparsp_core.engine.engine import Engine
from sparsp_core.engine.handle import PoolHandle
from sparsp_core.errors import InputError, RequestError, WorkerError, WorkerMemoryError
from sparsp_core.models import mismatch
from sparsp_core.models.mismatch import UnfitVaeError
from sparsp_core.planner.work import Card, Decoding
from sparsp_core.pool.requests import Begin
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.ui.progress import Progress

_LEAST_GAIN = 1.1  # since the frames must also travel back
_NO_GAIN = "was timed, and is no faster on several devices at this size"
_IN_HAND = 3  # pieces that the workers have at one time

Attempt = Callable[[Any, Tensor, PoolHandle, Progress, bool], Tensor]


class _Picture:
    """The frames of one video, filled as they come, while the workers go on."""

    def __init__(self, vae: Any, shape: torch.Size) -> None:
        self._vae, (self._length, self._dtype) = vae, comfy_compat.decoded_as(vae, shape)
        self._batch, self._filled = shape[0], 0
        self._frames: Tensor | None = None
        self._bar = comfy.utils.ProgressBar(self._batch * self._length)

    def add(self, bands: list[Tensor]) -> None:
        heights, (_, count, _, *rest) = [band.shape[2] for band in bands], bands[0].shape
        if self._frames is None:
            shape = (self._batch * self._length, sum(heights), *rest)
            self._frames = torch.empty(shape, dtype=self._dtype, device=self._vae.output_device)
        for place, band in zip(self._frames.narrow(0, self._filled, count).split(heights, 1), bands, strict=True):
            place.copy_(self._vae.process_output(place.copy_(band[0])))  # it is done in place on newer hosts
        self._filled += count
        self._bar.update(count)

    def frames(self) -> Tensor:
        assert self._frames is not None
        assert self._filled == len(self._frames)
        return self._frames


class _DecodeEngine(Engine):
    """The engine of SparSP VAE Decode. Workers keep the weights that fit beside it, and none once one has run out."""

    cramped = False

    def _shrink(self, worker: int) -> str:
        already, self.cramped = self.cramped, True
        return "" if already else "the models now leave the cards to the VAE."


def _gains(
    handle: PoolHandle, parallel: ParallelVae, needs: Decoding, cards: Sequence[Card], parts: Mapping[int, range]
) -> bool:
    """Whether the divided decode is faster than a whole one on ComfyUI's card, or is the only one that fits."""
    own = next(iter(handle.beside_host or handle.like_host), None)
    if own is None or needs.whole + needs.memory + needs.passing > cards[own].memory - cards[own].overhead:
        return True
    divided, whole = parallel.seconds(handle, parts, parallel.divide(needs, cards, [own]))
    return _LEAST_GAIN * divided < whole


def _attempt(vae: Any, latents: Tensor, handle: PoolHandle, progress: Progress, cramped: bool) -> Tensor:
    parallel = ParallelVae(vae, (1, *latents.shape[1:]))
    pool, cards, needs = handle.pool, handle.cards(), parallel.needs(latents.shape[2])
    parts = parallel.divide(needs, cards, pool.near)
    for worker, part in parts.items():
        taken = needs.whole + (needs.memory + needs.passing) * len(part) // sum(map(len, parts.values()))
        handle.arrange([], {worker: 0 if cramped else max(0, cards[worker].memory - cards[worker].overhead - taken)})
    parallel.load(handle, list(parts))
    if not _gains(handle, parallel, needs, cards, parts):
        disk_cache.store(parallel.timing_key([pool.devices[worker] for worker in pool.near]), "whole")
        raise UnfitVaeError(_NO_GAIN)
    pool.call(pool.everyone, Begin(trace=False, link_precision="exact"))
    progress.update(text=f"Decoding on {len(parts)} of {len(pool.near)} workers", decoders=list(parts))
    requests, picture = DecodeRequests(pool, parallel.split(parts, handle), raw=True), _Picture(vae, latents.shape)

    def wait(open_requests: int) -> None:
        while len(requests) > open_requests:
            pool.pump()
            for bands in requests.answered():
                picture.add(bands)

    for video in latents.split(1):
        pieces = video.split(parallel.adapter.piece, 2) if parallel.carries else [video]
        for index, piece in enumerate(pieces):
            wait(_IN_HAND - 1)
            requests.send(piece, last=index + 1 == len(pieces))
    wait(0)
    progress.update(workers=[{"device": pool.devices[worker].name, **pool.meters[worker]} for worker in parts])
    return picture.frames()


def _check(vae: Any, latents: Tensor, settings: PoolSettings, divided: bool) -> None:
    """Raises for a VAE, latents or settings that cannot decode on the pool, before any worker is started."""
    parallel = ParallelVae(vae, latents.shape)
    if latents.shape[1] != vae.latent_channels:
        raise InputError(
            f"samples has {latents.shape[1]} channels, but vae decodes {vae.latent_channels}. Load the model's own VAE."
        )
    if len(devices := pools.find_devices(settings)) < 2:
        raise UnfitVaeError("has only one device to run on")
    if divided and parallel.most < 2:
        raise UnfitVaeError("cannot divide so small a picture")
    if divided and disk_cache.load(parallel.timing_key(devices)):
        raise UnfitVaeError(_NO_GAIN)


def on_pool(
    vae: Any, latents: Tensor, settings: PoolSettings, progress: Progress, attempt: Attempt = _attempt
) -> Tensor:
    """Decode on this machine's workers. Raises UnfitVaeError if they fail for good."""
    try:
        with _DecodeEngine(settings, progress, local=True) as engine:
            frames = engine.run(lambda handle: attempt(vae, latents, handle, progress, engine.cramped))
    except RequestError as error:
        with left_to_host(vae, error) as unfit:
            raise unfit from None
    except WorkerError as error:
        logging.warning("SparSP: %s", error)
        cause = "ran out of memory" if isinstance(error, WorkerMemoryError) else "failed"
        raise UnfitVaeError(f"{cause} on the workers, as the log tells") from None
    assert frames is not None
    return frames


def _pool_or_stock(
    vae: Any, latents: Tensor, settings: PoolSettings | None, attempt: Attempt, stock: Callable[[], Tensor]
) -> Tensor:
    """Returns what `attempt` decodes on the pool, or what `stock` does if the pool cannot.

    With no `settings`, it uses the workers that are running, so that no others are started in their place. Its phase
    goes from "starting" to "done", since clients expect a sampler's progress with "decoding".
    """
    settings, began = settings or pools.latest_settings(), time.monotonic()
    with Progress(memory.throw_exception_if_processing_interrupted) as progress:
        try:
            with mismatch.raised_as(mismatch.of_vae):
                _check(vae, latents, settings, divided=attempt is _attempt)
                frames = on_pool(vae, latents, settings, progress, attempt)
        except UnfitVaeError as error:
            note = f"The vae {error}, so it runs as in VAE Decode."
        else:
            workers = len(progress.state["decoders"])
            progress.update(phase="done", text=f"Done in {time.monotonic() - began:.1f} s on {workers} workers")
            return frames
        logging.warning("SparSP: %s", note)
        progress.update(text=note, notes=[note])
        frames = stock()
        progress.update(phase="done")
        return frames


def decode(vae: Any, latents: Tensor, settings: PoolSettings | None) -> Tensor:
    """Returns the frames of VAE Decode."""
    latents = latents.unbind()[0] if latents.is_nested else latents
    frames = _pool_or_stock(vae, latents, settings, _attempt, lambda: vae.decode(latents))
    return frames.flatten(0, 1) if frames.ndim == 5 else frames


def _tiled_on_host(vae: Any, latents: Tensor, sizes: Mapping[str, Any]) -> Tensor:
    memory.load_models_gpu([vae.patcher], force_full_load=vae.disable_offload)  # the pool may have had it leave
    return vae.decode_tiled_3d(latents, **sizes)


def vae_on_pool(vae: Any, settings: PoolSettings | None) -> Any:
    """Returns a VAE that any node can use as before, and that decodes videos on the pool, whole or in tiles."""
    if getattr(vae, "latent_dim", None) != 3:
        return vae

    def is_video(latents: Tensor) -> bool:
        return latents.ndim == 5 and latents.shape[2] > 1

    def whole(latents: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not is_video(latents):
            return vae.decode(latents, *args, **kwargs)
        return decode(vae, latents, settings).unflatten(0, (len(latents), -1))

    def in_tiles(latents: Tensor, **sizes: Any) -> Tensor:
        stock = functools.partial(_tiled_on_host, vae, latents, sizes)
        if not is_video(latents):
            return stock()
        return _pool_or_stock(vae, latents, settings, functools.partial(tiled.attempt, sizes), stock)

    pooled = copy.copy(vae)
    pooled.decode, pooled.decode_tiled_3d = whole, in_tiles
    if tiled.ignores_tiles(vae):
        pooled.decode_tiled = lambda latents, *_, **__: whole(latents)
    return pooled
