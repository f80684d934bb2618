"""The two ways in which a stream's latents become frames."""

import collections
import weakref
from typing import Any

import torch
from torch import Tensor

from sparsp_core.host.families import ltx_vae, wan_vae
from sparsp_core.host.families.base import LongVideo
from sparsp_core.host.session import Session
from sparsp_core.plan.work import Decoding
from sparsp_core.pool.pool import Request
from sparsp_core.video.frames import to_bytes

OVERLAP = 4  # latents on each side of a block, for a VAE that is not causal
_PASSES = 14  # reads and writes of a convolution's output: norms, activations, padding and the cache


def _overlap(vae: Any) -> tuple[int, int]:
    """Latents to decode before and after a piece."""
    reach = ltx_vae.causal_reach(vae.first_stage_model)
    return (OVERLAP, OVERLAP) if reach is None else (reach, 0)


def needs(vae: Any, shape: torch.Size, block: int, session: Session) -> Decoding:
    """What the planner must allow for. `shape` is the whole latent's."""
    network, cells = vae.first_stage_model, shape[0] * shape[3] * shape[4]
    if not wan_vae.is_causal(network):
        piece = (1, shape[1], min(shape[2], block + sum(_overlap(vae))), *shape[3:])
        beside = session.warm.beside_host
        size = vae.model_size() + int(vae.memory_used_decode(piece, vae.vae_dtype)) if beside else 0
        return Decoding(
            flops_per_latent=0, elementwise_bytes_per_latent=0, memory=size, worker=next(iter(beside), None)
        )
    flops, values = wan_vae.work_per_cell(network)
    # ComfyUI's figure is for the published VAEs, whose decoders are 96 and 256 wide at their narrowest.
    width = min(1, next(iter(network.decoder.head.parameters())).numel() / 96)
    return Decoding(
        flops_per_latent=flops * cells,
        elementwise_bytes_per_latent=_PASSES * values * cells * vae.vae_dtype.itemsize,
        memory=vae.model_size() + int(shape[0] * width * vae.memory_used_decode(shape, vae.vae_dtype)),
    )


class WorkerDecoder:
    """A causal VAE, on the worker that the plan chose."""

    def __init__(self, vae: Any, session: Session) -> None:
        self._pool, self._worker, warm = session.pool, session.layout.decoder, session.warm
        self._requests: collections.deque[Request] = collections.deque()
        wanted = (weakref.ref(vae.first_stage_model), self._worker)
        if warm.decoder != wanted:
            session.say("Sending the VAE to its worker")
            usable = vae.vae_dtype != torch.bfloat16 or session.cards[self._worker].bf16
            dtype = vae.vae_dtype if usable else torch.float32
            warm.decoder = None
            self._pool.call(self._pool.everyone, "load_decoder", weights=None, dtype=dtype)
            state = vae.first_stage_model.state_dict()
            self._pool.call([self._worker], "load_decoder", on_cpu=True, weights=state, dtype=dtype)
            warm.decoder = wanted

    @property
    def busy(self) -> int:
        return len(self._requests)

    def push(self, latents: Tensor, last: bool) -> None:
        self._requests.append(self._pool.submit([self._worker], "decode", latents=latents, last=last))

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


def decoder_for(vae: Any, video: LongVideo, session: Session) -> WorkerDecoder | OverlappedDecoder:
    return WorkerDecoder(vae, session) if wan_vae.is_causal(vae.first_stage_model) else OverlappedDecoder(vae, video)
