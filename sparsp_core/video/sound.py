"""A video's sound, decoded piece by piece as its latents are finished."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sparsp_core.video import aac

# Seconds that are decoded around a piece, and dropped. They are longer than the decoders' convolutions reach.
BEFORE, AFTER = 2.0, 1.0


class Soundtrack:
    """`decode` turns a range of the sound's latent frames into [batch, 2, samples], from the first one's time on.

    There are `per_second` of them, and the first `known` are finished. The picture begins `skipped` seconds in.
    """

    def __init__(
        self, decode: Callable[[range], Tensor], per_second: float, rate: int, fps: float, skipped: float = 0
    ) -> None:
        self._decode, self._per_second, self.rate, self._fps = decode, per_second, rate, fps
        self._first = self._taken = round(skipped * rate)
        self.known = 0

    def _stop(self, frames: range) -> int:
        return self._first + aac.sample_at(frames.stop, self._fps, self.rate) + aac.LOOKAHEAD

    def _needed(self, frames: range) -> int:
        return math.ceil((self._stop(frames) / self.rate + AFTER) * self._per_second)

    def reaches(self, frames: range) -> bool:
        return self._needed(frames) <= self.known

    def take(self, frames: range) -> Tensor:
        """The samples that the encoder still needs for these frames. Where the sound has ended, they are silent."""
        start, stop, last = self._taken, self._stop(frames), min(self.known, self._needed(frames))
        first = max(0, min(last - 1, math.floor((start / self.rate - BEFORE) * self._per_second)))
        origin = round(first * self.rate / self._per_second)
        samples = self._decode(range(first, last))[:, :, start - origin : stop - origin].float().cpu()
        self._taken = stop
        return torch.nn.functional.pad(samples.nan_to_num().clamp(-1, 1), (0, stop - start - samples.shape[2]))
