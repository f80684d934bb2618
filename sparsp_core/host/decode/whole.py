"""SparSP VAE Decode: the frames of ComfyUI's VAE Decode, made on the pool."""

import logging
import time
from typing import Any

import comfy.model_management as memory
import comfy.utils
import torch
from torch import Tensor

from sparsp_core.errors import InputError, WorkerError, WorkerLostError, WorkerMemoryError
from sparsp_core.host import mismatch
from sparsp_core.host.decode.spread import Requests, Spread, left_to_host
from sparsp_core.host.engine import pools
from sparsp_core.host.engine.session import pin_budget
from sparsp_core.host.mismatch import UnfitVaeError
from sparsp_core.host.runner.requests import Arrange
from sparsp_core.host.ui.live import Live
from sparsp_core.pool.failure import RequestError
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.worker.link_service import Begin

_IN_HAND = 3  # pieces that the workers have at one time


class _Picture:
    """The frames of one video, filled as they come, while the workers go on."""

    def __init__(self, vae: Any, shape: torch.Size) -> None:
        known = getattr(vae.first_stage_model, "decode_output_shape", None)
        self._vae, self._length = vae, known(shape)[2] if known else vae.upscale_ratio[0](shape[2])
        self._dtype = getattr(vae, "vae_output_dtype", lambda: torch.float32)()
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


def _attempt(vae: Any, spread: Spread, latents: Tensor, warm: pools.Warm, live: Live, cramped: bool) -> Tensor:
    """The workers keep as much of their models as the decoder leaves room for, or nothing if `cramped`."""
    pool, cards = warm.pool, warm.started.cards(int(memory.extra_reserved_memory()))
    needs = spread.needs(latents.shape[2])
    parts = spread.divide(needs, cards, pool.near)
    for worker, part in parts.items():
        taken = needs.whole + (needs.memory + needs.passing) * len(part) // sum(map(len, parts.values()))
        room = 0 if cramped else max(0, cards[worker].memory - cards[worker].overhead - taken)
        pool.submit([worker], Arrange(models=[], room=room, pin_budget=pin_budget(pool, worker)))
    spread.load(warm, list(parts))
    pool.call(pool.everyone, Begin(trace=False, link_precision="exact"))
    live.update(text=f"Decoding on {len(parts)} of {len(pool.near)} workers", decoders=list(parts))
    requests, picture = Requests(pool, spread.split(parts, warm), raw=True), _Picture(vae, latents.shape)

    def wait(open_requests: int) -> None:
        while len(requests) > open_requests:
            pool.pump()
            for bands in requests.answered():
                picture.add(bands)

    for video in latents.split(1):
        pieces = video.split(spread.family.piece, 2) if spread.carries else [video]
        for index, piece in enumerate(pieces):
            wait(_IN_HAND - 1)
            requests.send(piece, last=index + 1 == len(pieces))
    wait(0)
    live.update(workers=[{"device": pool.devices[worker].name, **pool.meters[worker]} for worker in parts])
    return picture.frames()


def _check(vae: Any, latents: Tensor, settings: PoolSettings) -> None:
    """Before any worker is started."""
    spread = Spread(vae, latents.shape)
    if latents.shape[1] != vae.latent_channels:
        raise InputError(
            f"samples has {latents.shape[1]} channels, but vae decodes {vae.latent_channels}. Load the model's own VAE."
        )
    if len(pools.find_devices(settings)) < 2:
        raise UnfitVaeError("has only one device to run on")
    if spread.most < 2:
        raise UnfitVaeError("cannot divide so small a picture")


def on_pool(vae: Any, latents: Tensor, settings: PoolSettings, live: Live) -> Tensor:
    """It tries once more after a worker is lost, and once more after one runs out of memory."""
    spread = Spread(vae, (1, *latents.shape[1:]))
    faults: list[type] = []
    while True:
        try:
            with pools.borrow(settings, live.say, live.check, near=True) as warm:
                return _attempt(vae, spread, latents, warm, live, WorkerMemoryError in faults)
        except RequestError as error:
            with left_to_host(vae, error) as unfit:
                raise unfit from None
        except WorkerError as error:
            logging.warning("SparSP: %s", error)
            if type(error) in faults or not isinstance(error, WorkerLostError | WorkerMemoryError):
                cause = "ran out of memory" if isinstance(error, WorkerMemoryError) else "failed"
                raise UnfitVaeError(f"{cause} on the workers, as the log tells") from None
            faults.append(type(error))


def decode(vae: Any, latents: Tensor, settings: PoolSettings | None) -> Tensor:
    """With no `settings`, it uses the workers that are running, so that no others are started in their place.

    Its phase goes from "starting" to "done", since clients expect a sampler's progress with "decoding".
    """
    latents, began = latents.unbind()[0] if latents.is_nested else latents, time.monotonic()
    settings = settings or next((warm.settings for warm in reversed(pools.warm_pools())), PoolSettings())
    with Live(memory.throw_exception_if_processing_interrupted) as live:
        try:
            with mismatch.raised_as(mismatch.of_vae):
                _check(vae, latents, settings)
                frames = on_pool(vae, latents, settings, live)
        except UnfitVaeError as error:
            note = f"The vae {error}, so it runs as in VAE Decode."
        else:
            workers = len(live.state["decoders"])
            live.update(phase="done", text=f"Done in {time.monotonic() - began:.1f} s on {workers} workers")
            return frames
        logging.warning("SparSP: %s", note)
        live.update(text=note)
        frames = vae.decode(latents)
        live.update(phase="done")
        return frames.flatten(0, 1) if frames.ndim == 5 else frames
