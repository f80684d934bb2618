"""Drafts: previews of the segments that do not exist yet, drawn from predictions in a small share of the time."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import av
from torch import Tensor

from sparsp_core.video import aac, mp4
from sparsp_core.video.stream import Segment

SHARE = 0.01  # of the time so far
_WORTH_TIMING = 30  # seconds of a run, whose share pays for loading the fine previewer

# From latents to any number of pictures that span them, as [batch, pictures, height, width, 3] in bytes.
DraftRenderer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Draft(Segment):
    steps: int


@dataclass(frozen=True)
class _Prediction:
    steps: int
    latents: Callable[[], Tensor]


class Drafts:
    """Draws drafts with the `rough` previewer, or with the `fine` one whenever the share of the time pays for it.

    `spans` are the segments' frames. A draft that cannot be made is left out, and never ends a run. With a
    `sample_rate`, drafts have a silent track.
    """

    def __init__(
        self,
        folder: Path,
        fps: float,
        spans: Sequence[range],
        rough: DraftRenderer,
        fine: DraftRenderer | None,
        announce: Callable[[Draft], None],
        clock: Callable[[], float] = time.perf_counter,
        sample_rate: int = 0,
    ) -> None:
        self._rate = sample_rate
        self._folder, self._fps, self._spans, self._announce = folder, fps, spans, announce
        self._rough, self._fine, self._clock = rough, fine, clock
        self._began, self._spent, self._spent_rough = clock(), 0.0, 0.0
        self._fine_seconds: float | None = None  # for each frame
        self._predictions: dict[int, _Prediction] = {}
        self._latest: dict[int, list[Draft]] = {}  # one for each batch item
        self._drawn_fine: set[int] = set()
        self._files = 0
        self._broken = self.has_beginning = False

    def predict(self, index: int, steps: int, latents: Callable[[], Tensor]) -> None:
        self._predictions[index] = _Prediction(steps, latents)
        self.has_beginning |= index == 0

    def _behind(self, index: int) -> float:
        return self._predictions[index].steps - self._latest[index][0].steps if index in self._latest else math.inf

    def _forget(self, final: int) -> None:
        for index in [index for index in self._predictions if index < final or self._broken]:
            del self._predictions[index]

    def _choose(self, seconds: float, expected_seconds: float) -> tuple[int, DraftRenderer] | None:
        """Picks the next block and previewer. A block with no draft goes first; fine drafts get most of the share."""
        credit, order = SHARE * seconds - self._spent, sorted(self._predictions, key=lambda i: (-self._behind(i), i))
        stale = [index for index in order if self._behind(index) > 0 and index not in self._drawn_fine]
        if stale and stale[0] not in self._latest and self._spent_rough <= SHARE * seconds:
            return stale[0], self._rough
        saving = False
        if self._fine and self._fine_seconds is not None:
            saving = self._fine_seconds * max(map(len, self._spans)) <= SHARE * expected_seconds / 2
            wanted = [i for i in order if i not in self._drawn_fine] or [i for i in order if self._behind(i) > 0]
            if wanted and self._fine_seconds * len(self._spans[wanted[0]]) <= credit:
                return wanted[0], self._fine
        return (
            (stale[0], self._rough) if stale and self._spent_rough <= SHARE * seconds / (4 if saving else 1) else None
        )

    def pump(self, final: int, expected_seconds: float) -> None:
        """Draws one draft, if there is time. The first `final` segments need none."""
        began = self._clock()
        self._forget(final)
        untried = self._fine and self._fine_seconds is None and expected_seconds >= _WORTH_TIMING
        if untried and self._latest and self._predictions:
            self._try_fine(min(self._predictions), SHARE * expected_seconds / 4)
        elif chosen := self._choose(began - self._began, expected_seconds):
            self._draw(*chosen)
            self._spent_rough += (self._clock() - began) * (chosen[1] is self._rough)
        self._spent += self._clock() - began

    def _give_up_fine(self, error: Exception) -> None:
        if type(error).__name__ == "InterruptProcessingException":
            raise error
        logging.warning("SparSP: the tiny decoder failed, so drafts go on without it. %r", error)
        self._fine, self._drawn_fine = None, set()

    def _try_fine(self, index: int, most_seconds: float) -> None:
        """Times the fine previewer on ever larger corners of one latent, so that a slow one is found out cheaply."""
        assert self._fine
        latents, side = self._predictions[index].latents(), 8
        try:
            self._fine(latents[:1, :, :1, :side, :side])  # which loads it
            while True:
                corner, began = latents[:1, :, :1, :side, :side], self._clock()
                self._fine(corner)
                seconds, side = self._clock() - began, 2 * side
                if corner.shape[3:] == latents.shape[3:] or 4 * seconds > most_seconds:
                    break
        except Exception as error:  # a worker may have left no room on this card
            self._give_up_fine(error)
        else:
            self._fine_seconds = seconds * latents.numel() / corner.numel() / len(self._spans[index])

    def _draw(self, index: int, previewer: DraftRenderer) -> None:
        prediction, span, began = self._predictions[index], self._spans[index], self._clock()
        latents, drafts = prediction.latents(), []
        try:
            pictures = previewer(latents)
        except Exception as error:
            if previewer is self._rough:
                raise
            self._give_up_fine(error)
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for batch, item in enumerate(pictures):
                self._files += 1
                path = self._folder / f"draft_{batch}_{index:05}_{self._files}.mp4"
                sound = aac.silence(span, self._fps, self._rate) if self._rate else None
                mp4.write_draft(path, item.numpy(), len(span) / self._fps, sound)
                drafts.append(Draft(batch, index, span.start, len(span), path, prediction.steps))
        except (OSError, av.FFmpegError) as error:
            logging.warning("SparSP: the run goes on without drafts. %r", error)
            self._broken = True
            return
        if previewer is not self._rough:
            self._drawn_fine.add(index)
            self._fine_seconds = (self._clock() - began) / len(span)
        self._latest[index] = drafts
        for draft in drafts:
            self._announce(draft)

    def finish(self, final: int) -> list[Draft]:
        """Returns the drafts that follow the first `final` segments without a gap. Stale rough ones are redrawn."""
        found: list[Draft] = []
        for index in range(final, len(self._spans)):
            self._forget(final)
            if index in self._predictions and index not in self._drawn_fine and self._behind(index) > 0:
                self._draw(index, self._rough)
            if index not in self._latest:
                break
            found += self._latest[index]
        return found
