"""A video's sound, decoded piece by piece as its latents are finished."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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


@dataclass
class SceneSound:
    """The sound of a scene that begins at the video's `first_frame`, and whose picture begins `skipped` seconds in.

    `decode` turns a range of its latent frames into [batch, 2, samples], from the first one's time on. It has `length`
    of them, and the first `known` are finished.
    """

    decode: Callable[[range], Tensor]
    length: int
    first_frame: int = 0
    skipped: float = 0
    known: int = 0


class Soundtrack:
    """Decodes a video's sound for one segment after another, and afresh for each scene.

    There are `per_second` latent frames. A `normalised` sound is turned down if it is loud, as VAE Decode Audio does.
    `on_nan` is given the second at which a piece has NaN or infinite samples, which become silence.
    """

    def __init__(
        self,
        scenes: Sequence[SceneSound],
        per_second: float,
        rate: int,
        fps: float,
        *,
        normalised: bool = False,
        on_nan: Callable[[float], None] = lambda _: None,
    ) -> None:
        self.scenes, self._per_second, self.rate, self._fps = scenes, per_second, rate, fps
        self._taken, self.normalised, self._on_nan = 0, normalised, on_nan
        self._of_taken = self._of_decoded = torch.zeros(())  # their moments

    def _pieces(self, frames: range) -> Iterator[tuple[SceneSound, range, int]]:
        """Yields the scenes that the encoder needs for these frames, with their samples and how many latent frames."""
        stop = aac.sample_at(frames.stop, self._fps, self.rate) + aac.LOOKAHEAD
        starts = [aac.sample_at(scene.first_frame, self._fps, self.rate) for scene in self.scenes]
        for scene, begins, ends in zip(self.scenes, starts, [*starts[1:], stop], strict=True):
            shift = round(scene.skipped * self.rate) - begins
            if own := range(max(begins, self._taken) + shift, min(ends, stop) + shift):
                yield scene, own, min(scene.length, math.ceil((own.stop / self.rate + AFTER) * self._per_second))

    def reaches(self, frames: range) -> bool:
        return all(needed <= scene.known for scene, _, needed in self._pieces(frames))

    def _decoded(self, scene: SceneSound, own: range, last: int) -> Tensor:
        first = max(0, min(last - 1, math.floor((own.start / self.rate - BEFORE) * self._per_second)))
        origin = round(first * self.rate / self._per_second)
        decoded = scene.decode(range(first, last))[:, :, own.start - origin :].float().cpu()
        if len(broken := (~decoded[:, :, : len(own)].isfinite()).flatten(0, 1).any(0).nonzero()):
            self._on_nan((self._taken + int(broken[0])) / self.rate)
        samples, later = decoded.nan_to_num(0, 0, 0).tensor_split([len(own)], 2)
        self._of_taken = self._of_taken + _moments(samples)
        self._of_decoded = self._of_taken + _moments(later)
        return torch.nn.functional.pad(samples, (0, len(own) - samples.shape[2]))

    def take(self, frames: range) -> Tensor:
        """Decodes the samples that the encoder still needs for these frames. Past the known sound, they are silent."""
        found = []
        for scene, own, needed in list(self._pieces(frames)):
            samples = self._decoded(scene, own, max(1, min(scene.known, needed)))
            found.append(samples * bool(scene.known))
            self._taken += len(own)
        return torch.cat(found, 2)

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
