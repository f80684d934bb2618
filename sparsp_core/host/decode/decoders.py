"""The two ways in which a stream's latents become frames."""

import collections
import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor

from sparsp_core.host.engine.session import Session
from sparsp_core.host.families import vaes
from sparsp_core.host.families.base import LongVideo
from sparsp_core.host.runner.requests import Decode, LoadDecoder, TimeDecoder
from sparsp_core.host.sampling.task import Task
from sparsp_core.plan.work import Decoding
from sparsp_core.pool.pool import Pending
from sparsp_core.video.frames import to_bytes

OVERLAP = 6  # latents on each side of a block, for a VAE that is not causal


def _overlap(vae: Any) -> tuple[int, int]:
    """Latents to decode before and after a piece."""
    reach = vaes.causal_reach(vae.first_stage_model)
    return (OVERLAP, OVERLAP) if reach is None else (reach, 0)


def _memory(vae: Any, shape: torch.Size, block: int, session: Session) -> Decoding:
    network = vae.first_stage_model
    if vaes.carries_cache(network):
        working = shape[0] * vaes.narrowness(network) * vae.memory_used_decode(shape, vae.vae_dtype)
        return Decoding(memory=vae.model_size() + int(working))
    if not (beside := session.warm.beside_host):
        return Decoding(memory=0)
    piece = (1, shape[1], min(shape[2], block + sum(_overlap(vae))), *shape[3:])
    return Decoding(memory=vae.model_size() + int(vae.memory_used_decode(piece, vae.vae_dtype)), worker=beside[0])


class WorkerDecoder:
    """A causal VAE, on the worker that the plan chose."""

    def __init__(self, vae: Any, session: Session) -> None:
        self._pool, self._worker, warm = session.pool, session.layout.decoder, session.warm
        self._requests: collections.deque[Pending[Tensor | None]] = collections.deque()
        wanted = (weakref.ref(vae.first_stage_model), self._worker)
        if warm.decoder != wanted:
            session.say("Sending the VAE to its worker")
            usable = vae.vae_dtype != torch.bfloat16 or session.cards[self._worker].bf16
            dtype = vae.vae_dtype if usable else torch.float32
            warm.decoder = None
            self._pool.call(self._pool.everyone, LoadDecoder(None, dtype))
            state = vae.first_stage_model.state_dict()
            self._pool.call([self._worker], LoadDecoder(state, dtype))
            warm.decoder = wanted

    def seconds_per_latent(self, shape: torch.Size) -> float:
        (seconds,) = self._pool.call([self._worker], TimeDecoder(shape[1], shape[3:]))
        return shape[0] * seconds

    @property
    def busy(self) -> int:
        return len(self._requests)

    def push(self, latents: Tensor, last: bool) -> None:
        self._requests.append(self._pool.submit([self._worker], Decode(latents, last)))

    def take(self) -> list[Tensor]:
        found = []
        while self._requests and self._requests[0].done:
            found.append(self._requests.popleft().replies[self._worker])
        return [frames for frames in found if frames is not None]


class OverlappedDecoder:
    """Any other VAE, through ComfyUI's own decode: each piece with some latents around it, whose frames are dropped."""

    busy = 0

    def __init__(self, vae: Any, video: LongVideo) -> None:
        self._vae, self._video = vae, video
        self._before, self._after = _overlap(vae)
        self._held: Tensor | None = None
        self._shown = 0  # held latents whose frames have gone out
        self._ready: list[Tensor] = []

    def push(self, latents: Tensor, last: bool) -> None:
        held = self._held = latents if self._held is None else torch.cat([self._held, latents], 2)
        stop = held.shape[2] - (0 if last else self._after)
        if stop > self._shown:
            frames = self._vae.decode(held)
            self._ready.append(to_bytes(frames[:, self._video.frames(self._shown) : self._video.frames(stop)].float()))
            self._shown = min(stop, self._before)
            self._held = held[:, :, stop - self._shown :]

    def take(self) -> list[Tensor]:
        ready, self._ready = self._ready, []
        return ready


def plan_with_decoder(task: Task, session: Session) -> WorkerDecoder | OverlappedDecoder:
    """A first plan finds the decoder its worker. Once it is timed there, a second gives that worker fewer layers."""
    vae, shape = task.vae, task.recipe.samples.shape
    needs = _memory(vae, shape, task.grid.latents, session)
    session.plan(work := task.work(needs))
    if not vaes.carries_cache(vae.first_stage_model):
        return OverlappedDecoder(vae, task.recipe.video)
    decoder = WorkerDecoder(vae, session)
    timed = Decoding(memory=needs.memory, worker=session.layout.decoder, seconds=decoder.seconds_per_latent(shape))
    session.plan(dataclasses.replace(work, decoding=timed))
    return decoder
