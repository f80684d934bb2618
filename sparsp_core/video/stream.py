"""Finished blocks on their way to segments: decoded in order, then encoded on a thread, with bounded memory."""

import collections
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from sparsp_core.video import mp4

_IN_HAND = 2  # blocks that exist as frames at one time


class Decoder(Protocol):
    """Frames come out in order, as [batch, frames, height, width, 3] in bytes, but may lag behind their latents."""

    @property
    def busy(self) -> int:
        """Pushes that `take` has not answered yet."""

    def push(self, latents: Tensor, last: bool) -> None: ...

    def take(self) -> list[Tensor]: ...


@dataclass(frozen=True)
class Segment:
    batch: int
    index: int
    first_frame: int
    frames: int
    path: Path


class Stream:
    """One segment for each block and batch item. `frames(n)` is how many frames n latents make."""

    def __init__(
        self, folder: Path, fps: float, crf: int, frames: Callable[[int], int], announce: Callable[[Segment], None]
    ) -> None:
        self._folder, self._fps, self._crf, self._frames, self._announce = folder, fps, crf, frames, announce
        self.segments: list[Segment] = []
        self._encoder = ThreadPoolExecutor(1, "sparsp-encode")
        self._encoding: collections.deque[Future[None]] = collections.deque()
        self._closed = threading.Event()
        self._begun = 0  # segments given to the encoder, for each batch item

    def start(self, decoder: Decoder, wake: Callable[[], None]) -> None:
        """Expect the video from its beginning. After a restart, segments that exist are not written again."""
        self._decoder, self._wake = decoder, wake
        self._waiting: collections.deque[Tensor] = collections.deque()
        self._spans: collections.deque[tuple[int, range]] = collections.deque()
        self._decoded: list[Tensor] = []
        self._latents = self._blocks = 0
        self._last = False

    def add(self, latents: Tensor, last: bool) -> None:
        before, self._latents = self._latents, self._latents + latents.shape[2]
        self._spans.append((self._blocks, range(self._frames(before), self._frames(self._latents))))
        self._blocks += 1
        self._waiting.append(latents)
        self._nothing, self._last = latents[:, :, :0], last
        self.pump()

    def end(self) -> None:
        """No more blocks will come."""
        if self._blocks and not self._last:
            self._waiting.append(self._nothing)
            self._last = True

    @property
    def busy(self) -> bool:
        return bool(self._spans or self._encoding)

    def pump(self) -> None:
        while self._encoding and self._encoding[0].done():
            self._encoding.popleft().result()
        while self._waiting and self._decoder.busy + len(self._encoding) < _IN_HAND:
            self._decoder.push(self._waiting.popleft(), self._last and not self._waiting)
        self._decoded += self._decoder.take()
        while self._spans and sum(part.shape[1] for part in self._decoded) >= len(self._spans[0][1]):
            index, span = self._spans.popleft()
            frames, rest = torch.cat(self._decoded, 1).tensor_split([len(span)], 1)
            self._decoded = [rest.clone()]
            if index == self._begun:
                self._begun += 1
                self._encoding.append(self._encoder.submit(self._encode, index, span, frames))
                self._encoding[-1].add_done_callback(lambda _: self._wake())

    def _check(self) -> None:
        if self._closed.is_set():
            raise CancelledError

    def _encode(self, index: int, span: range, frames: Tensor) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for batch, item in enumerate(frames):
            segment = Segment(batch, index, span.start, len(span), self._folder / f"{batch}_{index:05}.mp4")
            try:
                mp4.write_segment(segment.path, item.numpy(), self._fps, self._crf, self._check)
            except BaseException:
                self._closed.set()  # a later segment must not follow a gap
                raise
            self.segments.append(segment)
            self._announce(segment)

    def close(self) -> None:
        self._closed.set()
        self._encoder.shutdown()
