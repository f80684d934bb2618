"""SparSP VAE Decode: the frames of ComfyUI's VAE Decode, made on the pool."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import comfy.model_management as memory
import comfy.utils
import torch
from torch import Tensor

from sparsp_core import comfy_compat, disk_cache
from sparsp_core.engine import pools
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


def _attempt(
    vae: Any, parallel: ParallelVae, latents: Tensor, handle: PoolHandle, progress: Progress, cramped: bool
) -> Tensor:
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


def _check(vae: Any, latents: Tensor, settings: PoolSettings) -> None:
    """Raises for a VAE, latents or settings that cannot decode on the pool, before any worker is started."""
    parallel = ParallelVae(vae, latents.shape)
    if latents.shape[1] != vae.latent_channels:
        raise InputError(
            f"samples has {latents.shape[1]} channels, but vae decodes {vae.latent_channels}. Load the model's own VAE."
        )
    if len(devices := pools.find_devices(settings)) < 2:
        raise UnfitVaeError("has only one device to run on")
    if parallel.most < 2:
        raise UnfitVaeError("cannot divide so small a picture")
    if disk_cache.load(parallel.timing_key(devices)):
        raise UnfitVaeError(_NO_GAIN)


def on_pool(vae: Any, latents: Tensor, settings: PoolSettings, progress: Progress) -> Tensor:
    """Decode on this machine's workers. Raises UnfitVaeError if they fail for good."""
    parallel = ParallelVae(vae, (1, *latents.shape[1:]))
    try:
        with _DecodeEngine(settings, progress, local=True) as engine:
            frames = engine.run(lambda handle: _attempt(vae, parallel, latents, handle, progress, engine.cramped))
    except RequestError as error:
        with left_to_host(vae, error) as unfit:
            raise unfit from None
    except WorkerError as error:
        logging.warning("SparSP: %s", error)
        cause = "ran out of memory" if isinstance(error, WorkerMemoryError) else "failed"
        raise UnfitVaeError(f"{cause} on the workers, as the log tells") from None
    assert frames is not None
    return frames


def decode(vae: Any, latents: Tensor, settings: PoolSettings | None) -> Tensor:
    """Decodes latents on the pool, or as VAE Decode does if the pool cannot.

    With no `settings`, it uses the workers that are running, so that no others are started in their place. Its phase
    goes from "starting" to "done", since clients expect a sampler's progress with "decoding".
    """
    latents, began = latents.unbind()[0] if latents.is_nested else latents, time.monotonic()
    settings = settings or pools.latest_settings()
    with Progress(memory.throw_exception_if_processing_interrupted) as progress:
        try:
            with mismatch.raised_as(mismatch.of_vae):
                _check(vae, latents, settings)
                frames = on_pool(vae, latents, settings, progress)
        except UnfitVaeError as error:
            note = f"The vae {error}, so it runs as in VAE Decode."
        else:
            workers = len(progress.state["decoders"])
            progress.update(phase="done", text=f"Done in {time.monotonic() - began:.1f} s on {workers} workers")
            return frames
        logging.warning("SparSP: %s", note)
        progress.update(text=note)
        frames = vae.decode(latents)
        progress.update(phase="done")
        return frames.flatten(0, 1) if frames.ndim == 5 else frames
