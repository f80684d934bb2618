"""Lays a video's streams of latents, picture and sound, on one time line.

The queue and the journal know only *rows*: one tensor with an entry for each of the video's latents along axis 2. For a
video alone, that is the video. With sound, a row is a latent's picture followed by the frames of sound that it lasts.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsp_core.planner.windows import Window


def _along(tensor: Tensor, axis: int, places: Sequence[int]) -> Tensor:
    return tensor.index_select(axis, torch.tensor(places, dtype=torch.long, device=tensor.device))


def last_along(tensor: Tensor, axis: int, count: int) -> Tensor:
    """Returns a tensor's last entries along an axis. If it has too few, its first is repeated."""
    return _along(tensor, axis, [max(0, n) for n in range(tensor.shape[axis] - count, tensor.shape[axis])])


class Streams:
    """Converts between rows and *parts*, the model's tensor for each stream. This class is for a video alone."""

    def cut(self, whole: Sequence[Tensor], latents: Sequence[int]) -> list[Tensor]:
        """Returns each stream's part for these latents."""
        return [_along(whole[0], 2, latents), *self.sound(whole[1:], latents)]

    def sound(self, whole: Sequence[Tensor], latents: Sequence[int]) -> list[Tensor]:
        """Returns the parts for these latents of the streams after the picture."""
        return []

    def rows(self, parts: Sequence[Tensor], latents: Sequence[int]) -> Tensor:
        return parts[0]

    def parts(self, rows: Tensor, latents: Sequence[int]) -> list[Tensor]:
        return [rows]

    def result(self, rows: Tensor) -> list[Tensor]:
        """Returns the parts for a LATENT, from the video's first rows."""
        return self.parts(rows, range(rows.shape[2]))

    def video(self, rows: Tensor) -> Tensor:
        """Returns the picture in these rows, as a view."""
        return rows

    def weights(self, window: Window) -> Tensor:
        """Returns the weights of the rows that the window keeps, for blending where windows overlap."""
        return torch.tensor(window.weights, dtype=torch.float32).view(-1, 1, 1)


class WithSound(Streams):
    """The streams of a video with sound, in which latent n lasts from `borders[n]` to the next border.

    Borders count frames of sound, along `axis`. The sound has `length` frames. Any beyond them are only padding, and no
    part of the result.
    """

    def __init__(self, video: Sequence[int], sound: Sequence[int], axis: int, borders: Sequence[int]) -> None:
        self.axis, self.borders, self.length = axis, borders, sound[axis]
        self._picture = (video[1], *video[3:])
        self._frame = tuple(size for dim, size in enumerate(sound) if dim not in (0, axis))
        self._most = max(stop - start for start, stop in itertools.pairwise(borders))

    def frames(self, latents: Sequence[int]) -> list[int]:
        return [frame for latent in latents for frame in range(self.borders[latent], self.borders[latent + 1])]

    def _slots(self, latents: Sequence[int]) -> list[int]:
        counts = (self.borders[latent + 1] - self.borders[latent] for latent in latents)
        return [row * self._most + slot for row, count in enumerate(counts) for slot in range(count)]

    def sound(self, whole: Sequence[Tensor], latents: Sequence[int]) -> list[Tensor]:
        """Returns the sound for these latents. One that ends early repeats its last frame."""
        frames = self.frames(latents)
        return [_along(part, self.axis, [min(n, part.shape[self.axis] - 1) for n in frames]) for part in whole]

    def rows(self, parts: Sequence[Tensor], latents: Sequence[int]) -> Tensor:
        video, sound = parts[0].movedim(2, 1).flatten(2), parts[1].movedim(self.axis, 1).flatten(2)
        slots = torch.tensor(self._slots(latents), dtype=torch.long, device=video.device)
        spaced = video.new_zeros(len(video), len(latents) * self._most, sound.shape[2])
        spaced = spaced.index_copy(1, slots, sound.to(video))
        return torch.cat([video, spaced.view(len(video), len(latents), -1)], 2)[:, None, :, None]

    def parts(self, rows: Tensor, latents: Sequence[int]) -> list[Tensor]:
        spaced = rows[:, 0, :, 0, math.prod(self._picture) :].reshape(len(rows), -1, *self._frame)
        return [self.video(rows), _along(spaced, 1, self._slots(latents)).movedim(1, self.axis)]

    def result(self, rows: Tensor) -> list[Tensor]:
        picture, sound = super().result(rows)
        return [picture, sound.narrow(self.axis, 0, min(self.length, sound.shape[self.axis]))]

    def video(self, rows: Tensor) -> Tensor:
        return rows[:, 0, :, 0, : math.prod(self._picture)].unflatten(2, self._picture).movedim(1, 2)

    def weights(self, window: Window) -> Tensor:
        """Returns blending weights. The sound's rise and fall frame by frame, as the picture's do latent by latent."""
        slots = self._slots(window.kept)
        rising, sound = torch.arange(1.0, len(slots) + 1), torch.ones(len(window.kept) * self._most)
        sound[slots] = torch.minimum(rising, rising.flip(0))
        sound = sound.view(-1, 1, self._most).repeat_interleave(math.prod(self._frame), 2)
        return torch.cat([super().weights(window).expand(-1, -1, math.prod(self._picture)), sound], 2)


def timed_borders(starts: Sequence[float], per_second: float, frames: int) -> list[int]:
    """Returns borders for latents that start at these seconds. Each is rounded alone, so the streams never drift."""
    return [*(min(frames, round(start * per_second)) for start in starts), frames]


def with_sound_in_each(blocks: Sequence[range], borders: Sequence[int]) -> list[int]:
    """Moves borders so that each block has a frame of sound, since no sampler or model takes an empty stream."""
    found = list(borders)
    for block in blocks:
        found[block.stop] = max(found[block.stop], found[block.start] + 1)
    return list(itertools.accumulate(found, max))


def even_borders(latents: int, frames: int) -> list[int]:
    """Returns borders as if all latents were equally long, as ComfyUI's context windows have them."""
    return [round(latent * frames / latents) for latent in range(latents + 1)]
