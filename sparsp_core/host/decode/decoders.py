"""The ways in which a stream's latents become frames."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsp_core.host.decode.spread import Requests, Spread
from sparsp_core.host.engine.pools import Warm
from sparsp_core.host.engine.session import Session
from sparsp_core.host.families import vaes
from sparsp_core.host.families.base_vae import Overlap
from sparsp_core.host.families.long_video import LongVideo
from sparsp_core.host.mismatch import UnfitVaeError
from sparsp_core.plan import spans
from sparsp_core.plan.layout import Layout
from sparsp_core.plan.work import Card, Decoding
from sparsp_core.video.frames import to_bytes

_TILE_PIXELS = 256  # ComfyUI's, when a whole decode runs out of memory


def _overlap(vae: Any) -> Overlap:
    return vaes.overlap(vae.first_stage_model)


class Pieces:
    """For a VAE that cannot carry on: each piece has some latents around it, whose frames are dropped."""

    def __init__(self, vae: Any, video: LongVideo) -> None:
        self._overlap, self._video = _overlap(vae), video
        self._held: Tensor | None = None
        self._shown = 0  # held latents whose frames have gone out

    def cut(self, latents: Tensor, last: bool) -> tuple[Tensor, tuple[int, int]] | None:
        """The next piece, if there is one, and where its new frames start and stop."""
        held = self._held = latents if self._held is None else torch.cat([self._held, latents], 2)
        stop = (
            held.shape[2] if last else (held.shape[2] - self._overlap.after) // self._overlap.step * self._overlap.step
        )
        if stop <= self._shown:
            return None
        new, self._shown = (self._video.frames(self._shown), self._video.frames(stop)), min(stop, self._overlap.before)
        self._held = held[:, :, stop - self._shown :]
        return held if last else held[:, :, : stop + self._overlap.after], new


class WorkerDecoder:
    def __init__(self, requests: Requests, pieces: Pieces | None) -> None:
        self._requests, self._pieces = requests, pieces

    @property
    def busy(self) -> int:
        return len(self._requests)

    def push(self, latents: Tensor, last: bool) -> None:
        if not self._pieces:
            self._requests.send(latents, last)
        elif piece := self._pieces.cut(latents, last):
            self._requests.send(piece[0], True, keep=piece[1])

    def take(self) -> list[Tensor]:
        return [torch.cat(bands, 2) if len(bands) > 1 else bands[0] for bands in self._requests.answered()]


class OverlappedDecoder:
    """A VAE that workers cannot run, through ComfyUI's own decode."""

    busy = 0

    def __init__(self, vae: Any, video: LongVideo) -> None:
        self._vae, self._pieces = vae, Pieces(vae, video)
        self._ready: list[Tensor] = []

    def push(self, latents: Tensor, last: bool) -> None:
        if piece := self._pieces.cut(latents, last):
            self._ready.append(to_bytes(self._vae.decode(piece[0])[:, slice(*piece[1])].float()))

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
    def _piece(self) -> int:
        overlap = _overlap(self.vae)
        return min(self.shape[2], self.block + overlap.before + overlap.after)

    def _on_host(self, warm: Warm, why: object, cells: Sequence[int]) -> Decoding:
        note = f"The vae {why}, so ComfyUI's own process decodes it in overlapping pieces, and sampling waits for that."
        if not warm.beside_host:
            return Decoding(memory=0, on_host=note)
        peak = self.vae.memory_used_decode((1, self.shape[1], self._piece, *cells), self.vae.vae_dtype)
        return Decoding(memory=self.vae.model_size() + int(peak), on_host=note, worker=warm.beside_host[0])

    def needs(self, warm: Warm) -> Decoding:
        try:
            return Spread(self.vae, self.shape).needs(self._piece)
        except UnfitVaeError as error:
            return self._on_host(warm, error, self.shape[3:])

    def instead(self, warm: Warm) -> Decoding | None:
        """ComfyUI decodes in tiles what does not fit. Wan's VAE is too small for that to make room for a job."""
        if vaes.carries_cache(self.vae.first_stage_model):
            return None
        tile = [min(cells, _TILE_PIXELS // self.video.pixels_per_cell) for cells in self.shape[3:]]
        return self._on_host(warm, "does not fit on the cards without tiles", tile)

    def place(self, warm: Warm, cards: Sequence[Card], layout: Layout) -> list[Decoding]:
        """On all the workers that help, or on one. A small picture or a slow link makes that the faster way."""
        spread = Spread(self.vae, self.shape)
        needs = spread.needs(self._piece)
        home = spans.home(cards, layout.members)
        parts, alone = (spread.divide(needs, cards, workers) for workers in (home, [layout.decoder]))
        try:
            spread.load(warm, list(parts))
        except UnfitVaeError as error:
            return [self._on_host(warm, error, self.shape[3:])]
        repeats = 1 if spread.carries else self._piece / min(self.block, self.shape[2])
        times = spread.seconds(warm, parts, cards, layout.decoder)
        ways = [
            dataclasses.replace(needs, parts=p, seconds=t * repeats) for p, t in zip((parts, alone), times, strict=True)
        ]
        return ways if len(parts) > 1 else ways[:1]

    def decoder(self, session: Session) -> WorkerDecoder | OverlappedDecoder:
        assert session.decoding
        if not (parts := session.decoding.parts):
            return OverlappedDecoder(self.vae, self.video)
        spread, layout = Spread(self.vae, self.shape), session.layout
        # A stage is a job ahead of the next. If all decoded after the same job, each would wait for the later ones.
        stages = {worker: layout.stage_of(worker) for worker in parts}
        lags = {worker: (max(stages.values()) - stage) * layout.lanes for worker, stage in stages.items()}
        requests = Requests(session.pool, spread.split(parts, session.warm), raw=False, lags=lags)
        return WorkerDecoder(requests, None if spread.carries else Pieces(self.vae, self.video))
