"""How a video is cut in time for a VAE that cannot carry on from one piece to the next."""

import collections
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from sparsp_core.models.long_video import LongVideo
from sparsp_core.models.vae import Overlap

Piece = tuple[Tensor, tuple[int, int]]  # latents, and where the frames that are wanted of them start and stop


class Pieces(Protocol):
    def cut(self, latents: Tensor, last: bool) -> Iterator[Piece]:
        """Takes the next latents, and yields the pieces that can be decoded with them."""

    def joined(self, frames: Tensor) -> Tensor:
        """Returns the video's next frames, given the next piece's decoded bytes."""


class Overlapping:
    """Pieces that each have some latents of context around them, whose frames are dropped."""

    def __init__(self, overlap: Overlap, video: LongVideo) -> None:
        self._overlap, self._video = overlap, video
        self._held: Tensor | None = None
        self._shown = 0  # held latents whose frames have gone out

    def cut(self, latents: Tensor, last: bool) -> Iterator[Piece]:
        held = self._held = latents if self._held is None else torch.cat([self._held, latents], 2)
        stop = held.shape[2] - (0 if last else self._overlap.after)
        if stop > self._shown:
            new = self._video.frames(self._shown), self._video.frames(stop)
            self._shown = min(stop, self._overlap.before)
            self._held = held[:, :, stop - self._shown :]
            yield held, new

    def joined(self, frames: Tensor) -> Tensor:
        return frames


class TimeTiles:
    """Tiles of `size` latents that fade into each other, as in VAE Decode (Tiled). One tile is a whole decode."""

    STOCK, _OVERLAP = 16, 2  # latents, for that node's defaults of 64 and 8 frames

    def __init__(self, size: int, video: LongVideo) -> None:
        self._size, self._video = size, video
        self._held: Tensor | None = None
        self._followed = collections.deque[bool]()  # for each tile that is being decoded
        self._fading: Tensor | None = None  # the frames that the latest tile shares with the next

    def cut(self, latents: Tensor, last: bool) -> Iterator[Piece]:
        self._held = latents if self._held is None else torch.cat([self._held, latents], 2)
        while self._held.shape[2] > self._size:
            tile, self._held = self._held[:, :, : self._size], self._held[:, :, self._size - self._OVERLAP :]
            self._followed.append(True)
            yield tile, (0, self._video.frames(self._size))
        if last:
            self._followed.append(False)
            yield self._held, (0, self._video.frames(self._held.shape[2]))

    def joined(self, frames: Tensor) -> Tensor:
        shared, followed = self._video.frames(self._OVERLAP), self._followed.popleft()
        if self._fading is not None:
            rising = torch.arange(1.0, shared + 1)
            own = rising * (frames.shape[1] - torch.arange(shared)).clamp(max=shared) / shared  # a short one falls too
            share = (own / (own + rising.flip(0))).view(-1, 1, 1, 1)
            mixed = self._fading.float().lerp(frames[:, :shared].float(), share)
            frames = torch.cat(
                [(mixed if frames.is_floating_point() else mixed.round()).to(frames.dtype), frames[:, shared:]], 1
            )
        self._fading = frames[:, -shared:].clone() if followed else None
        return frames[:, :-shared] if followed else frames
