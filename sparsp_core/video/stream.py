"""Finished blocks on their way to segments: decoded in order, then encoded on a thread, with bounded memory."""

import collections
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from sparsp_core.storage import room
from sparsp_core.video import mp4
from sparsp_core.video.sound import Recording, Soundtrack

_IN_HAND = 2  # blocks that exist as frames at one time


class FrameSource(Protocol):
    """A streaming decoder. Its frames are [batch, frames, height, width, 3] bytes, in order but perhaps lagging."""

    @property
    def busy(self) -> int:
        """The number of pushes that `take` has not answered yet."""

    def push(self, latents: Tensor, last: bool) -> None: ...

    def take(self) -> list[Tensor]: ...


@dataclass(frozen=True)
class Segment:
    batch: int
    index: int
    first_frame: int
    frames: int
    path: Path


class Segments:
    """Encodes a run's segments: one for each block and batch item. They outlast a restart of its workers.

    On a full disk the encoder waits, and `on_full_disk` is told why.
    """

    def __init__(
        self,
        folder: Path,
        fps: float,
        crf: int,
        announce: Callable[[Segment], None],
        sound: Soundtrack | None = None,
        on_full_disk: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._on_full_disk = on_full_disk
        self.sound, self._recordings = sound, list[Recording]()  # by batch item
        self._folder, self._fps, self._crf, self._announce = folder, fps, crf, announce
        self.written: list[Segment] = []
        self.begun = 0  # blocks given to the encoder
        self._encoder = ThreadPoolExecutor(1, "sparsp-encode")
        self._encoding: collections.deque[Future[None]] = collections.deque()
        self._closed = threading.Event()

    def add(self, span: range, frames: Tensor, wake: Callable[[], None]) -> None:
        samples = self.sound.take(span) if self.sound else None
        if self.sound and not self._recordings:  # the segments keep the level that the first one's sound suggests
            for batch, gain in enumerate(self.sound.gains()):
                copy = self._folder / f"{batch}_sound.raw" if self.sound.normalised else None
                self._recordings.append(Recording(self.sound.rate, gain, copy))
        self._encoding.append(self._encoder.submit(self._encode, self.begun, span, frames, samples))
        self._encoding[-1].add_done_callback(lambda _: wake())
        self.begun += 1

    def pending(self) -> int:
        """Returns how many blocks are still being encoded, and raises what went wrong with earlier ones."""
        while self._encoding and self._encoding[0].done():
            self._encoding.popleft().result()
        return len(self._encoding)

    def finish(self, check: Callable[[], None] = lambda: None) -> None:
        while self.pending():
            check()
            wait([self._encoding[0]], 0.1)

    def _check(self) -> None:
        if self._closed.is_set():
            raise CancelledError

    def opening(self, batch: int) -> list[bytes]:
        """The first packets of sound for a file that joins this batch item's segments, as `mp4.join` takes them."""
        if not self.sound or all(segment.batch != batch for segment in self.written):
            return []
        return self._recordings[batch].opening(self.sound.gains()[batch])

    def _write(self, write: Callable[..., None], *arguments: object) -> None:
        room.when_there_is_room(functools.partial(write, *arguments), self._folder, self._check, self._on_full_disk)

    def _encode(self, index: int, span: range, frames: Tensor, samples: Tensor | None) -> None:
        self._write(lambda: self._folder.mkdir(parents=True, exist_ok=True))
        for batch, item in enumerate(frames):
            segment = Segment(batch, index, span.start, len(span), self._folder / f"{batch}_{index:05}.mp4")
            try:
                track = None
                if samples is not None:
                    self._write(self._recordings[batch].copy, samples[batch].numpy())
                    track = self._recordings[batch].track(samples[batch].numpy(), span, self._fps)
                self._write(mp4.write_segment, segment.path, item.numpy(), self._fps, self._crf, self._check, track)
            except BaseException:
                self._closed.set()  # a later segment must not follow a gap
                raise
            self.written.append(segment)
            self._announce(segment)

    def close(self) -> None:
        self._closed.set()
        self._encoder.shutdown()


class SceneDecoders:
    """A FrameSource that takes the next of these `decoders` after each `last`, so that no frame mixes two scenes."""

    def __init__(self, decoders: Iterator[FrameSource]) -> None:
        self._decoders, self._begun, self._ended = decoders, list[FrameSource](), True

    @property
    def busy(self) -> int:
        return sum(decoder.busy for decoder in self._begun)

    def push(self, latents: Tensor, last: bool) -> None:
        if self._ended:
            self._begun.append(next(self._decoders))
        self._ended = last
        self._begun[-1].push(latents, last)

    def take(self) -> list[Tensor]:
        frames = self._begun[0].take() if self._begun else []
        while len(self._begun) > 1 and not self._begun[0].busy:
            del self._begun[0]
            frames += self._begun[0].take()
        return frames


class Stream:
    """Feeds a video's blocks through a decoder, from a scene's beginning. Segments that exist are not written again.

    That scene has the `first` segment and frame. `frames(n)` is how many frames n latents make. `wake` is called, on
    any thread, when `pump` has work. Once it is `abandoned`, the decoder is given no more.
    """

    def __init__(
        self,
        segments: Segments,
        decoder: FrameSource,
        frames: Callable[[int], int],
        wake: Callable[[], None],
        abandoned: Callable[[], bool] = lambda: False,
        first: tuple[int, int] = (0, 0),
    ) -> None:
        self._abandoned = abandoned
        self._segments, self._decoder, self._frames, self._wake = segments, decoder, frames, wake
        self._waiting: collections.deque[tuple[Tensor, bool]] = collections.deque()
        self._spans: collections.deque[tuple[int, range]] = collections.deque()
        self._decoded: list[Tensor] = []
        self._nothing: Tensor | None = None  # no latents, in the shape of the scene that has not ended
        (self._blocks, self._origin), self._latents, self._draining = first, 0, False

    def add(self, latents: Tensor, last: bool) -> None:
        """Takes the next block, which may be the `last` of its scene."""
        before, self._latents = self._latents, self._latents + latents.shape[2]
        span = range(self._origin + self._frames(before), self._origin + self._frames(self._latents))
        self._spans.append((self._blocks, span))
        self._blocks += 1
        self._waiting.append((latents, last))
        self._nothing = None if last else latents[:, :, :0]
        if last:
            self._origin, self._latents = span.stop, 0
        self.pump()

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._decoder.busy) or self._abandoned()

    def drain(self, wait: Callable[[], None]) -> None:
        """Finishes the segments once no more blocks will come. `wait` blocks until `pump` may have work."""
        if self._nothing is not None:
            self._waiting.append((self._nothing, True))
        self._draining = True
        self.pump()
        while (self._spans or self._segments.pending()) and not self._abandoned():
            wait()
            self.pump()

    def pump(self) -> None:
        self._segments.pending()
        self._pass_on()
        while self._waiting and self._decoder.busy + self._segments.pending() < _IN_HAND and not self._abandoned():
            self._decoder.push(*self._waiting.popleft())
            self._pass_on()  # at once, or a decoder that answers at once would be given the whole backlog

    def _pass_on(self) -> None:
        self._decoded += self._decoder.take()
        while self._spans and sum(part.shape[1] for part in self._decoded) >= len(self._spans[0][1]):
            if self._segments.sound and not (self._draining or self._segments.sound.reaches(self._spans[0][1])):
                break
            index, span = self._spans.popleft()
            parts = [part for part in self._decoded if part.shape[1]]
            frames, rest = (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).tensor_split([len(span)], 1)
            self._decoded = [rest.clone() if rest.shape[1] <= len(span) else rest]  # a view keeps all of its frames
            if index == self._segments.begun:
                self._segments.add(span, frames, self._wake)
