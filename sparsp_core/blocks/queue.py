"""DualParal's queue: a sampler for each block in flight, fed by passes over windows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from sparsp_core.blocks import checkpoint
from sparsp_core.blocks.checkpoint import CheckpointPolicy
from sparsp_core.blocks.sampler import ModelQuery, Returned, Sampler
from sparsp_core.blocks.state import BlockState
from sparsp_core.blocks.streams import Streams
from sparsp_core.planner.schedule import Pass, Schedule
from sparsp_core.planner.windows import Plan, Source
from sparsp_core.storage.journal import Journal


class NotFiniteError(RuntimeError):
    """The model gave NaN or infinity."""


class Flight(Protocol):
    """A pass that has been launched, as a future for its prediction."""

    @property
    def done(self) -> bool: ...

    def prediction(self) -> Tensor: ...


class Denoiser(Protocol):
    """The model's side of the queue. Latents are rows, as in streams.py."""

    def sampler(self, block: int) -> Sampler:
        """Returns a block's sampler, which yields a `ModelQuery` for each call and returns the finished latents."""

    def settled(self, finished: Tensor, latents: range, at: ModelQuery | None) -> Tensor:
        """Returns finished latents as the model takes them: at a query's noise level, or as their sampler left them."""

    def launch(self, of: Pass, x: Tensor, query: ModelQuery) -> Flight: ...


class BlockQueue:
    """Denoises a video's blocks into `latents`, and calls `finished` with each block in order.

    The given blocks are already in `latents`. If a window's passes leave state in the denoiser, `stateful_calls` is how
    many a window makes. One that has made fewer begins again after a resume.
    """

    def __init__(
        self,
        plan: Plan,
        schedule: Schedule,
        denoiser: Denoiser,
        journal: Journal,
        latents: Tensor,
        finished: Callable[[int], None],
        streams: Streams | None = None,
        stateful_calls: int = 0,
    ) -> None:
        self._stateful_calls = stateful_calls
        self._weigh = (streams or Streams()).weights
        self._plan, self._schedule, self._denoiser, self._journal = plan, schedule, denoiser, journal
        self._latents, self._finished = latents, finished
        self._states: dict[int, BlockState] = {}
        self._checkpoints = CheckpointPolicy(journal, plan, latents, self._states, checkpoints=not stateful_calls)
        self._flights: list[tuple[Pass, ModelQuery, Flight]] = []
        self._landed = [0] * len(plan.windows)
        self._at_rest = False  # no sampler is between an answer and its next query
        self.done = self.resumed = self.passes = 0

    @contextlib.contextmanager
    def running(self) -> Iterator["BlockQueue"]:
        """Resumes from the journal. If the `with` block ends before the last block has, the state is saved."""
        try:
            self._resume()
            self._at_rest = True
            yield self
        finally:
            try:
                if self._at_rest and self.share_done < 1:
                    self._checkpoints.write(self._checkpoint, leaving=True)
            finally:
                for block in self._states.values():
                    block.close()

    @property
    def share_done(self) -> float:
        return self.done / len(self._plan.blocks)

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    def launch(self) -> bool:
        """Launches the next pass, and returns whether one was ready."""
        if of := self._schedule.next():
            self._launch(of)
        return of is not None

    def land(self) -> bool:
        """Takes in a pass that has come back, and returns whether one had."""
        self._checkpoints.write(self._checkpoint)
        if landed := next((entry for entry in self._flights if entry[2].done), None):
            self._flights.remove(landed)
            self._land(*landed)
            self._hand_on()
        return landed is not None

    def _restart_call(self, window: int) -> int:
        return checkpoint.restart_call(self._plan, self._landed, self._schedule.finished, window)

    def _checkpoint(self) -> checkpoint.Checkpoint:
        calls = [self._restart_call(window) for window in range(len(self._landed))]
        return checkpoint.Checkpoint(calls, self._schedule.finished, self._schedule.switch, self._states)

    def _resume(self) -> None:
        start, saved = checkpoint.restart(self._journal, self._plan, self._latents, self._stateful_calls), None
        try:
            saved = checkpoint.load(self._journal, self._plan, self._latents, self._denoiser.sampler, start.done)
        except RuntimeError as error:  # made-up predictions can also break a sampler's own arithmetic
            self._journal.note(f"The job's checkpoint could not be used ({error}), so its steps are taken again.")
        if saved:
            self._restore(saved)
        else:
            self._journal.forget_checkpoint()
            self._replay(start)
        self.resumed = (self.done if saved else start.done) - self._plan.given

    def _restore(self, saved: checkpoint.Checkpoint) -> None:
        self._states |= saved.states
        if self._stateful_calls:
            self._journal.note("An earlier release began this job, and did not keep the state of its step cache.")
        self._checkpoints.logging, self._checkpoints.checkpoints, self._landed = False, True, saved.calls
        self._schedule.resume(list(saved.calls))
        self._schedule.finished[:] = saved.finished
        for index, block in saved.states.items():
            if block.sampler:
                call = min(saved.calls[window] for window in self._plan.feeders[index])
                self._schedule.ask(index, call, block.queries[call].expert)
        self._schedule.switch = saved.switch
        self._hand_on()

    def _replay(self, start: checkpoint.Restart) -> None:
        plan, self._landed = self._plan, start.calls
        self._schedule.resume(list(start.calls))
        for block in range(start.done):
            self._schedule.finished[block] = block not in start.replayed
            self.done += 1
            self._finished(block)
        unfinished = [
            w for w, window in enumerate(plan.windows) if not all(self._schedule.finished[b] for b in window.feeds)
        ]
        for call in range(max(start.calls)):
            for window in unfinished:
                if call < start.calls[window]:
                    prediction = self._journal.prediction(window, call)
                    assert prediction is not None
                    self._deliver(window, call, prediction)
        self._hand_on()

    def _hand_on(self) -> None:
        while self.done < len(self._plan.blocks) and self._schedule.finished[self.done]:
            self.done += 1
            self._finished(self.done - 1)
            self._checkpoints.moved_on(self.done)

    def _begin(self, index: int) -> None:
        if index not in self._states and not self._schedule.finished[index]:
            self._states[index] = BlockState(self._plan, index, self._denoiser.sampler(index))
            self._advance(self._states[index], 0, None)

    def _advance(self, block: BlockState, call: int, prediction: Tensor | None) -> None:
        assert block.sampler
        if call not in block.queries:  # else it was restored past this call, whose pass only refilled the cache
            event = block.sampler.send(prediction)
            if isinstance(event, Returned):
                self._finish(block, event.value, call)
            else:
                block.asked(call, event, event.x.to("cpu", copy=True))
        if block.sampler:
            self._schedule.ask(block.block, call, block.queries[call].expert)

    def _finish(self, block: BlockState, latents: Tensor, calls: int) -> None:
        block.close()
        self._schedule.finish(block.block)
        if block.block < self.done:  # it was only replayed
            return
        if not latents.isfinite().all():
            raise NotFiniteError(
                f"Block {block.block} has NaN or infinite latents after its last step. Try another sampler."
            )
        self._latents[:, :, block.span.start : block.span.stop] = latents
        self._checkpoints.finished(block.block, latents, calls)

    def _source(self, source: Source, call: int, query: ModelQuery) -> Tensor:
        span, block = source.latents, self._states.get(source.block)
        if source.lead is not None and block and call + source.lead in block.states:
            return block.x(call + source.lead, span)
        finished = self._latents[:, :, span.start : span.stop]
        return self._denoiser.settled(finished, span, query if source.lead is None else None)

    def _moving(self, window: int) -> list[int]:
        return sorted({source.block for source in self._plan.windows[window].sources if source.lead is not None})

    def _launch(self, of: Pass) -> None:
        window = self._plan.windows[of.window]
        self._at_rest = False
        for block in self._moving(of.window):
            self._begin(block)
        self._at_rest = True
        query = self._states[window.feeds.start].queries[of.call]
        x = torch.cat([self._source(source, of.call, query) for source in window.sources], 2)
        self._flights.append((of, query, self._denoiser.launch(of, x, query)))
        self.passes += 1

    def _land(self, of: Pass, query: ModelQuery, flight: Flight) -> None:
        window = self._plan.windows[of.window]
        prediction = flight.prediction()[:, :, :, window.dropped :]
        if not all(end.isfinite() for end in prediction.aminmax()):
            raise NotFiniteError(
                f"The model gave NaN or infinite values in block {window.feeds.start} at step {query.step + 1}. "
                "Check the model, its LoRAs and the conditioning, or compute in bf16 or fp32."
            )
        self._checkpoints.landed(of.window, of.call, prediction)
        self._schedule.land()
        self._landed[of.window], self._at_rest = of.call + 1, False
        self._deliver(of.window, of.call, prediction)
        self._at_rest = True
        for index in self._moving(of.window):
            if index in self._states and not (index == 0 and self._plan.settings.anchor):
                self._forget_states(self._states[index])

    def _forget_states(self, block: BlockState) -> None:
        readers = self._plan.readers[block.block]
        block.forget_before(
            min(self._restart_call(w) + source.lead for w, source in readers if source.lead is not None)
        )
        if not block.sampler and not block.states:
            del self._states[block.block]

    def _deliver(self, window: int, call: int, prediction: Tensor) -> None:
        for index in self._plan.windows[window].feeds:
            self._begin(index)
            if (block := self._states.get(index)) and block.sampler:
                block.receive(window, call, prediction)
                while block.sampler:
                    asked = self._schedule.asked[index] - 1
                    if (mean := block.take(asked, self._weigh)) is None:
                        break
                    self._advance(block, asked + 1, mean)
