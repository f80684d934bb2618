"""DualParal's queue: a sampler for each block in flight, fed by passes over windows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from sparsp_core.denoise import resume
from sparsp_core.denoise.coroutine import Coroutine, Returned
from sparsp_core.denoise.journal import Journal
from sparsp_core.plan.schedule import Pass, Schedule
from sparsp_core.plan.windows import Plan, Source


class NotFiniteError(RuntimeError):
    """The model gave NaN or infinity."""


@dataclass(frozen=True)
class Question:
    """A sampler's model call. It is answered with the predictions of the wanted `branches`, stacked."""

    x: Tensor
    sigma: Tensor
    expert: int
    step: int
    branches: tuple[bool, ...]
    options: Any = None


class Flight(Protocol):
    @property
    def done(self) -> bool: ...

    def prediction(self) -> Tensor: ...


class Denoiser(Protocol):
    """The model's side of the queue. Latents are [batch, channels, latents, height, width]."""

    def sampler(self, block: int) -> Coroutine:
        """It asks Questions and returns the block's finished latents."""

    def settled(self, finished: Tensor, latents: range, at: Question | None) -> Tensor:
        """Finished latents as the model takes them: at a question's noise level, or else as their sampler left them."""

    def launch(self, of: Pass, x: Tensor, question: Question) -> Flight: ...


class BlockQueue:
    """It fills `latents`, whose given blocks are in place, and calls `finished` with each block in order."""

    def __init__(
        self,
        plan: Plan,
        schedule: Schedule,
        denoiser: Denoiser,
        journal: Journal,
        latents: Tensor,
        finished: Callable[[int], None],
    ) -> None:
        self._plan, self._schedule, self._denoiser, self._journal = plan, schedule, denoiser, journal
        self._latents, self._finished = latents, finished
        self._samplers: dict[int, Coroutine] = {}
        self._questions: dict[int, dict[int, Question]] = {}  # by block and call, while a window may need them
        self._parts: dict[tuple[int, int], dict[int, Tensor]] = {}  # by block and call, then by window
        self._flights: list[tuple[Pass, Question, Flight]] = []
        self._unsaved: tuple[int, int, Tensor] | None = None
        self.done = self.resumed = self.passes = 0

    def run(self, wait: Callable[[], None]) -> None:
        """`wait` blocks until something may have landed."""
        try:
            self._resume()
            while self.done < len(self._plan.blocks):
                while (of := self._schedule.next()) is not None:
                    self._launch(of)
                self._save_pass()  # only now, so that the workers do not wait for the disk
                assert self._flights, "the schedule deadlocked"
                if landed := next((entry for entry in self._flights if entry[2].done), None):
                    self._flights.remove(landed)
                    self._land(*landed)
                else:
                    wait()
        finally:
            for sampler in self._samplers.values():
                sampler.close()

    def _save_pass(self) -> None:
        if self._unsaved:
            self._journal.save_pass(*self._unsaved)
            self._unsaved = None

    def _resume(self) -> None:
        plan, start = self._plan, resume.restart(self._journal, self._plan, self._latents)
        self.resumed = start.done - plan.given
        self._schedule.resume(list(start.calls))
        for block in range(start.done):
            self._schedule.finished[block] = block not in start.replayed
            self.done += 1
            self._finished(block)
        live = [w for w, window in enumerate(plan.windows) if not all(self._schedule.finished[b] for b in window.feeds)]
        for call in range(max(start.calls)):
            for window in live:
                if call < start.calls[window]:
                    prediction = self._journal.prediction(window, call)
                    assert prediction is not None
                    self._deliver(window, call, prediction)

    def _begin(self, block: int) -> None:
        if block not in self._samplers and not self._schedule.finished[block]:
            self._samplers[block], self._questions[block] = self._denoiser.sampler(block), {}
            self._advance(block, 0, None)

    def _advance(self, block: int, call: int, prediction: Tensor | None) -> None:
        event = self._samplers[block].send(prediction)
        if not isinstance(event, Returned):
            self._questions[block][call] = event
            self._schedule.ask(block, call, event.expert)
            return
        self._samplers.pop(block).close()
        self._schedule.finish(block)
        if block < self.done:  # it was only replayed
            return
        if not event.value.isfinite().all():
            raise NotFiniteError(f"Block {block} has NaN or infinite latents after its last step. Try another sampler.")
        span = self._plan.blocks[block]
        self._latents[:, :, span.start : span.stop] = event.value
        self._save_pass()
        self._journal.save_block(block, event.value, call)
        while self.done < len(self._plan.blocks) and self._schedule.finished[self.done]:
            self.done += 1
            self._finished(self.done - 1)
        if self.done < len(self._plan.blocks):
            resume.forget_old_passes(self._journal, self._plan, self.done)

    def _source(self, source: Source, call: int, question: Question) -> Tensor:
        span = source.latents
        if source.lead is not None and (state := self._questions[source.block].get(call + source.lead)):
            first = self._plan.blocks[source.block].start
            return state.x[:, :, span.start - first : span.stop - first]
        finished = self._latents[:, :, span.start : span.stop]
        return self._denoiser.settled(finished, span, question if source.lead is None else None)

    def _launch(self, of: Pass) -> None:
        window, launched = self._plan.windows[of.window], self._schedule.launched
        moving = {source.block for source in window.sources if source.lead is not None}
        for block in sorted(moving):
            self._begin(block)
        question = self._questions[window.feeds.start][of.call]
        x = torch.cat([self._source(source, of.call, question) for source in window.sources], 2)
        self._flights.append((of, question, self._denoiser.launch(of, x, question)))
        self.passes += 1
        for block in moving - ({0} if self._plan.settings.anchor else set()):
            needed = min(
                launched[w] + source.lead for w, source in self._plan.readers[block] if source.lead is not None
            )
            self._questions[block] = {call: asked for call, asked in self._questions[block].items() if call >= needed}

    def _land(self, of: Pass, question: Question, flight: Flight) -> None:
        window = self._plan.windows[of.window]
        prediction = flight.prediction()[:, :, :, window.dropped :]
        if not all(end.isfinite() for end in prediction.aminmax()):
            raise NotFiniteError(
                f"The model gave NaN or infinite values in block {window.feeds.start} at step {question.step + 1}. "
                "Check the model, its LoRAs and the conditioning, or compute in bf16 or fp32."
            )
        self._unsaved = (of.window, of.call, prediction)
        self._schedule.land()
        self._deliver(of.window, of.call, prediction)

    def _deliver(self, window: int, call: int, prediction: Tensor) -> None:
        for block in self._plan.windows[window].feeds:
            self._begin(block)
            if block in self._samplers:
                self._parts.setdefault((block, call), {})[window] = prediction
            while len(self._parts.get(key := (block, self._schedule.asked[block] - 1), ())) == len(
                self._plan.feeders[block]
            ):
                self._advance(block, key[1] + 1, self._blend(block, self._parts.pop(key)))

    def _blend(self, block: int, parts: dict[int, Tensor]) -> Tensor:
        """The weighted mean of the windows' predictions, added in window order whichever came first."""
        span, sample = self._plan.blocks[block], next(iter(parts.values()))
        total = sample.new_zeros((*sample.shape[:3], len(span), *sample.shape[4:]))
        mass = sample.new_zeros(len(span), 1, 1)
        for index, prediction in sorted(parts.items()):
            window = self._plan.windows[index]
            start, stop = max(span.start, window.kept.start), min(span.stop, window.kept.stop)
            theirs, ours = (slice(start - first, stop - first) for first in (window.kept.start, span.start))
            if len(parts) == 1:
                return prediction[:, :, :, theirs]
            weights = sample.new_tensor(window.weights[theirs]).view(-1, 1, 1)
            total[:, :, :, ours].addcmul_(prediction[:, :, :, theirs], weights)
            mass[ours] += weights
        return total.div_(mass)
