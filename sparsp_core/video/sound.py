"""A video's sound, decoded piece by piece as its latents are finished."""

import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsp_core.video import aac

# Seconds that are decoded around a piece, and dropped. They are longer than the decoders' convolutions reach.
BEFORE, AFTER = 2.0, 1.0
_DEVIATIONS = 5  # in full scale, at least, after VAE Decode Audio
_READ_BYTES = 1 << 20


def _moments(samples: Tensor) -> Tensor:
    """For each batch item: the number of samples, their sum, and the sum of their squares."""
    flat = samples.flatten(1).double()
    return torch.stack([flat.new_full((len(flat),), flat.shape[1]), flat.sum(1), flat.square().sum(1)])


class Soundtrack:
    """Decodes a video's sound for one segment after another.

    `decode` turns a range of the sound's latent frames into [batch, 2, samples], from the first one's time on. There
    are `per_second` of them, and the first `known` are finished. The picture begins `skipped` seconds in. A
    `normalised` sound is turned down if it is loud, as VAE Decode Audio does. `on_nan` is given the second at which a
    piece has NaN or infinite samples, which become silence.
    """

    def __init__(
        self,
        decode: Callable[[range], Tensor],
        per_second: float,
        rate: int,
        fps: float,
        skipped: float = 0,
        *,
        normalised: bool = False,
        on_nan: Callable[[float], None] = lambda _: None,
    ) -> None:
        self._decode, self._per_second, self.rate, self._fps = decode, per_second, rate, fps
        self._first = self._taken = round(skipped * rate)
        self.known, self.normalised, self._on_nan = 0, normalised, on_nan
        self._of_taken = self._of_decoded = torch.zeros(())  # their moments

    def _stop(self, frames: range) -> int:
        return self._first + aac.sample_at(frames.stop, self._fps, self.rate) + aac.LOOKAHEAD

    def _needed(self, frames: range) -> int:
        return math.ceil((self._stop(frames) / self.rate + AFTER) * self._per_second)

    def reaches(self, frames: range) -> bool:
        return self._needed(frames) <= self.known

    def take(self, frames: range) -> Tensor:
        """Decodes the samples that the encoder still needs for these frames. Past the sound's end, they are silent."""
        start, stop, last = self._taken, self._stop(frames), min(self.known, self._needed(frames))
        first = max(0, min(last - 1, math.floor((start / self.rate - BEFORE) * self._per_second)))
        origin = round(first * self.rate / self._per_second)
        decoded = self._decode(range(first, last))[:, :, start - origin :].float().cpu()
        if len(broken := (~decoded[:, :, : stop - start].isfinite()).flatten(0, 1).any(0).nonzero()):
            self._on_nan((start - self._first + int(broken[0])) / self.rate)
        samples, later = decoded.nan_to_num(0, 0, 0).tensor_split([stop - start], 2)
        self._taken, self._of_taken = stop, self._of_taken + _moments(samples)
        self._of_decoded = self._of_taken + _moments(later)
        return torch.nn.functional.pad(samples, (0, stop - start - samples.shape[2]))

    def gains(self) -> list[float]:
        """Returns each batch item's gain, judged by all that has been decoded so far."""
        count, total, squares = self._of_decoded
        deviations = ((squares - total**2 / count) / (count - 1)).sqrt().nan_to_num(0)
        return (1 / (_DEVIATIONS * self.normalised * deviations).clamp(min=1)).tolist()


class Recording:
    """One batch item's sound as AAC, at this `gain`. With a `copy` on disk, it can be encoded again at another."""

    def __init__(self, rate: int, gain: float, copy: Path | None) -> None:
        self._rate, self._gain, self._copy = rate, gain, copy
        self._encoder, self._packets, self._copied = aac.Encoder(rate), 0, 0

    def copy(self, samples: Any) -> None:
        """Adds the next segment's samples to the copy. It may be called again if it fails."""
        if self._copy:
            with self._copy.open("ab") as file:
                file.truncate(self._copied)
                file.write(samples.T.tobytes())
            self._copied += samples.nbytes

    def track(self, samples: Any, frames: range, fps: float) -> aac.Track:
        """Encodes the next segment's track from an array of [2, samples]."""
        self._encoder.hear((self._gain * samples).clip(-1, 1))
        track = self._encoder.track(frames, fps)
        self._packets += len(track.packets)
        return track

    def _encoded_again(self, copy: Path, gain: float) -> Iterator[bytes]:
        encoder = aac.Encoder(self._rate)
        with copy.open("rb") as file:
            for index, data in enumerate(iter(lambda: file.read(_READ_BYTES), b"")):
                encoder.hear((gain * np.frombuffer(data, np.float32).reshape(-1, 2).T).clip(-1, 1))
                packets, encoder.packets = encoder.packets, []
                yield from packets if index else [encoder.priming, *packets]

    def opening(self, gain: float) -> list[bytes]:
        """What a saved file's sound begins with: the priming packet, and all the others if the `gain` has changed."""
        if self._copy and gain != self._gain:
            return list(itertools.islice(self._encoded_again(self._copy, gain), 1 + self._packets))
        return [self._encoder.priming]
