"""Decodes a video block by block while it is sampled, on the workers or in ComfyUI's own process."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsp_core.engine.decoding.parallel_vae import DecodeRequests, ParallelVae
from sparsp_core.engine.decoding.pieces import Overlapping, Pieces, TimeTiles
from sparsp_core.engine.handle import PoolHandle
from sparsp_core.models import registry
from sparsp_core.models.long_video import LongVideo
from sparsp_core.models.mismatch import UnfitVaeError
from sparsp_core.models.wan.vae import carries_cache
from sparsp_core.planner import spans
from sparsp_core.planner.layout import Layout
from sparsp_core.planner.work import Card, Decoding
from sparsp_core.video.frames import to_flagged_bytes, without_flags, without_nan
from sparsp_core.weights import ram

_TILE_PIXELS = 256  # ComfyUI's, when a whole decode runs out of memory
_WHOLE_VALUES = 1 << 30  # in the frames of a whole decode, so that its memory has a bound: 385 frames at 1280x720
_CONVERSION_BYTES = 9  # for each value while it becomes a byte: two floats and the byte


class _Decoder:
    """Joins decoded `pieces` into frames, and tells `on_nan` the number of a frame that was not finite.

    The pieces are flagged bytes, or floats.
    """

    def __init__(self, pieces: Pieces | None, on_nan: Callable[[int], None]) -> None:
        self._pieces, self._on_nan, self._taken = pieces, on_nan, 0

    def _frames(self, piece: Tensor) -> Tensor:
        piece = self._pieces.joined(piece) if self._pieces else piece
        frames, broken = without_nan(piece) if piece.is_floating_point() else without_flags(piece)
        if broken is not None:
            self._on_nan(self._taken + broken)
        self._taken += frames.shape[1]
        return frames


class WorkerDecoder(_Decoder):
    """Decodes on the workers. `process` is applied to what they return."""

    def __init__(
        self,
        requests: DecodeRequests,
        pieces: Pieces | None,
        on_nan: Callable[[int], None],
        process: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(pieces, on_nan)
        self._requests, self._process = requests, process

    @property
    def busy(self) -> int:
        return len(self._requests)

    def push(self, latents: Tensor, last: bool) -> None:
        if not self._pieces:
            self._requests.send(latents, last)
            return
        for piece, keep in self._pieces.cut(latents, last):
            self._requests.send(piece, True, keep=keep)

    def take(self) -> list[Tensor]:
        answers = self._requests.answered()
        return [self._frames(self._process(torch.cat(bands, 2) if len(bands) > 1 else bands[0])) for bands in answers]


class OverlappedDecoder(_Decoder):
    """Decodes in pieces through ComfyUI's own `decode`, for a VAE that workers cannot run."""

    busy = 0
    _pieces: Pieces

    def __init__(
        self,
        vae: Any,
        video: LongVideo,
        pieces: Pieces | None = None,
        on_nan: Callable[[int], None] = lambda _: None,
        process: Callable[[Tensor], Tensor] = to_flagged_bytes,
    ) -> None:
        super().__init__(pieces or Overlapping(registry.vae_overlap(vae.first_stage_model), video), on_nan)
        self._vae, self._ready, self._process = vae, list[Tensor](), process

    def push(self, latents: Tensor, last: bool) -> None:
        for piece, keep in self._pieces.cut(latents, last):
            self._ready.append(self._frames(self._process(self._vae.decode(piece)[:, slice(*keep)].float().cpu())))

    def take(self) -> list[Tensor]:
        ready, self._ready = self._ready, []
        return ready


@dataclasses.dataclass(frozen=True)
class StreamingVae:
    """A VAE that decodes latents of this `shape` as they come, in blocks of at most `block`, to bytes or `floats`."""

    vae: Any
    video: LongVideo
    shape: torch.Size
    block: int
    floats: bool = False

    def _values(self, latents: int) -> int:
        """Returns how many colour values the frames of so many latents have, in one video."""
        return 3 * self.video.frames(latents) * math.prod(self.shape[3:]) * self.video.pixels_per_cell**2

    @functools.cached_property
    def _tile(self) -> int | None:
        """The latents that are decoded at a time, if every frame depends on the whole video: all, where they fit."""
        if not registry.sees_whole_video(self.vae.first_stage_model):
            return None
        most = min(_WHOLE_VALUES, ram.free_bytes()[0] // _CONVERSION_BYTES)
        fits = self.shape[2] <= self.block or self.shape[0] * self._values(self.shape[2]) <= most
        return self.shape[2] if fits else min(self.shape[2], TimeTiles.STOCK)

    @property
    def _piece(self) -> int:
        overlap = registry.vae_overlap(self.vae.first_stage_model)
        return self._tile or min(self.shape[2], self.block + overlap.before + overlap.after)

    def _on_host(self, handle: PoolHandle, why: object, cells: Sequence[int]) -> Decoding:
        how = "as VAE Decode does" if self._tile else "in overlapping pieces"
        note = f"The vae {why}, so ComfyUI's own process decodes it {how}, and sampling waits for that."
        if not handle.beside_host:
            return Decoding(memory=0, on_host=note)
        peak = self.vae.memory_used_decode((1, self.shape[1], self._piece, *cells), self.vae.vae_dtype)
        return Decoding(memory=self.vae.model_size() + int(peak), on_host=note, worker=handle.beside_host[0])

    def _on_workers(self, parallel: ParallelVae) -> Decoding:
        """Returns the workers' memory needs, with the gathered frames and bytes that ComfyUI's Hunyuan figure omits."""
        needs, values = parallel.needs(self._piece), self._values(self._tile or 0)
        passing = values * self.vae.vae_dtype.itemsize + max(needs.passing, values * _CONVERSION_BYTES)
        return dataclasses.replace(needs, passing=passing)

    def needs(self, handle: PoolHandle) -> Decoding:
        try:
            return self._on_workers(ParallelVae(self.vae, self.shape))
        except UnfitVaeError as error:
            return self._on_host(handle, error, self.shape[3:])

    def tiled_on_host(self, handle: PoolHandle) -> Decoding | None:
        """Returns the needs of a tiled decode on the host, or None for Wan's VAE, which is too small to make room."""
        if carries_cache(self.vae.first_stage_model):
            return None
        tile = [min(cells, _TILE_PIXELS // self.video.pixels_per_cell) for cells in self.shape[3:]]
        return self._on_host(handle, "does not fit on the cards without tiles", tile)

    def load_and_time(self, handle: PoolHandle, cards: Sequence[Card], layout: Layout) -> list[Decoding]:
        """Loads and times the decoder, and returns the ways to decode: on all the workers that help, or on one.

        A small picture or a slow link makes one worker the faster way.
        """
        parallel = ParallelVae(self.vae, self.shape)
        needs = self._on_workers(parallel)
        home = spans.home(cards, layout.members)
        parts, alone = (parallel.divide(needs, cards, workers) for workers in (home, [layout.decoder]))
        try:
            parallel.load(handle, list(parts))
        except UnfitVaeError as error:
            return [self._on_host(handle, error, self.shape[3:])]
        repeats = 1 if parallel.carries or self._tile else self._piece / min(self.block, self.shape[2])
        times = parallel.seconds(handle, parts, alone if len(parts) > 1 else None)
        ways = [
            dataclasses.replace(needs, parts=p, seconds=t * repeats) for p, t in zip((parts, alone), times, strict=True)
        ]
        return ways if len(parts) > 1 and math.isfinite(times[1]) else ways[:1]

    def _pieces(self) -> Pieces:
        return (
            TimeTiles(self._tile, self.video)
            if self._tile
            else Overlapping(registry.vae_overlap(self.vae.first_stage_model), self.video)
        )

    def decoder(
        self,
        handle: PoolHandle,
        layout: Layout | None,
        decoding: Decoding | None,
        note: Callable[[str], None],
        on_nan: Callable[[int], None],
    ) -> WorkerDecoder | OverlappedDecoder:
        """Returns the decoder for the planned `decoding`, with a `note` if its frames may differ from VAE Decode's."""
        if self._tile and self._tile < self.shape[2]:
            note(
                "The video is too large for this vae to decode at once, so it is decoded 64 frames at a time, as VAE "
                "Decode (Tiled) does. Its frames may differ from VAE Decode's."
            )
        if not (parts := decoding and decoding.parts):
            return OverlappedDecoder(
                self.vae, self.video, self._pieces(), on_nan, Tensor.float if self.floats else to_flagged_bytes
            )
        parallel = ParallelVae(self.vae, self.shape)
        if (
            not (parallel.carries or self._tile or self.shape[2] <= self.block)
            and registry.vae_overlap(self.vae.first_stage_model).after
        ):
            note("This vae is decoded in overlapping pieces, so the frames may differ slightly from VAE Decode's.")
        # A stage is one model call ahead of the next. If all decoded after the same call, each would wait for the rest.
        last = max(map(layout.stage_of, parts)) if layout else 0
        lags = {worker: (last - layout.stage_of(worker)) * layout.lanes for worker in parts} if layout else None
        requests = DecodeRequests(handle.pool, parallel.split(parts, handle), raw=self.floats, lags=lags)
        return WorkerDecoder(requests, None if parallel.carries else self._pieces(), on_nan, self._from_workers)

    def _from_workers(self, pixels: Tensor) -> Tensor:
        return self.vae.process_output(pixels.float()) if self.floats else pixels
