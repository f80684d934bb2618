"""The two ways in which a stream's latents become frames."""

import collections
import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor

from sparsp_core.host.engine.pools import Warm
from sparsp_core.host.engine.session import Session
from sparsp_core.host.families import vaes
from sparsp_core.host.families.base import LongVideo
from sparsp_core.host.runner.requests import Decode, LoadDecoder, TimeDecoder
from sparsp_core.plan.work import Card, Decoding
from sparsp_core.pool.pool import Pending, Pool
from sparsp_core.video.frames import to_bytes

OVERLAP = 6  # latents on each side of a block, for a VAE that is not causal
_CACHE = 0.35  # the share of a causal decoder's peak that stays between its pieces


def _overlap(vae: Any) -> tuple[int, int]:
    """Latents to decode before and after a piece."""
    reach = vaes.causal_reach(vae.first_stage_model)
    return (OVERLAP, OVERLAP) if reach is None else (reach, 0)


class WorkerDecoder:
    """A causal VAE, on the worker that holds it."""

    def __init__(self, pool: Pool, worker: int) -> None:
        self._pool, self._worker = pool, worker
        self._requests: collections.deque[Pending[Tensor | None]] = collections.deque()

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


@dataclasses.dataclass(frozen=True)
class Vae:
    """A VAE for latents of this `shape`, which come in blocks of at most `block`."""

    vae: Any
    video: LongVideo
    shape: torch.Size
    block: int

    @property
    def _on_worker(self) -> bool:
        return vaes.carries_cache(self.vae.first_stage_model)

    def needs(self, warm: Warm) -> Decoding:
        vae, shape = self.vae, self.shape
        if self._on_worker:
            peak = vaes.narrowness(vae.first_stage_model) * vae.memory_used_decode(shape, vae.vae_dtype)
            return Decoding(memory=vae.model_size() + int(shape[0] * _CACHE * peak), passing=int((1 - _CACHE) * peak))
        if not warm.beside_host:
            return Decoding(memory=0)
        piece = (1, shape[1], min(shape[2], self.block + sum(_overlap(vae))), *shape[3:])
        peak = vae.memory_used_decode(piece, vae.vae_dtype)
        return Decoding(memory=vae.model_size() + int(peak), worker=warm.beside_host[0])

    def place(self, warm: Warm, worker: int, card: Card) -> Decoding | None:
        if not self._on_worker:
            return None
        pool, network = warm.pool, self.vae.first_stage_model
        if warm.decoder != (wanted := (weakref.ref(network), worker)):
            dtype = self.vae.vae_dtype if self.vae.vae_dtype != torch.bfloat16 or card.bf16 else torch.float32
            warm.decoder = None
            pool.call(pool.everyone, LoadDecoder(None, dtype))
            pool.call([worker], LoadDecoder(network.state_dict(), dtype))
            warm.decoder = wanted
        (seconds,) = pool.call([worker], TimeDecoder(self.shape[1], self.shape[3:]))
        return dataclasses.replace(self.needs(warm), worker=worker, seconds=self.shape[0] * seconds)

    def decoder(self, session: Session) -> WorkerDecoder | OverlappedDecoder:
        if self._on_worker:
            return WorkerDecoder(session.pool, session.layout.decoder)
        return OverlappedDecoder(self.vae, self.video)
