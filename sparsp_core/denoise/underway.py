"""A block from its sampler's first question until no window needs anything of it but its finished latents."""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from sparsp_core.denoise.sampler import Question, Sampler
from sparsp_core.plan.windows import Plan, Window


class Underway:
    """Its `sampler` waits for the answer to `call`. A finished block has none."""

    def __init__(self, plan: Plan, block: int, sampler: Sampler | None) -> None:
        self._plan, self.block, self.span = plan, block, plan.blocks[block]
        self.sampler, self.call = sampler, 0
        self.questions: dict[int, Question] = {}  # by call, while a window may need them
        self.states: dict[int, Tensor] = {}  # their x
        self.parts: dict[tuple[int, int], Tensor] = {}  # predictions for this block, by call and window

    def asked(self, call: int, question: Question, x: Tensor) -> None:
        self.call, self.states[call], self.questions[call] = call, x, dataclasses.replace(question, x=x)

    def forget_before(self, call: int) -> None:
        for old in [asked for asked in self.states if asked < call]:
            del self.states[old]
            self.questions.pop(old, None)

    def close(self) -> None:
        if self.sampler:
            self.sampler.close()
        self.sampler = None

    def x(self, call: int, latents: range) -> Tensor:
        return self.states[call][:, :, latents.start - self.span.start : latents.stop - self.span.start]

    def _shared(self, window: int, counted_from: int) -> slice:
        kept = self._plan.windows[window].kept
        return slice(max(self.span.start, kept.start) - counted_from, min(self.span.stop, kept.stop) - counted_from)

    def receive(self, window: int, call: int, prediction: Tensor) -> None:
        self.parts[call, window] = prediction[:, :, :, self._shared(window, self._plan.windows[window].kept.start)]

    def take(self, call: int, weigh: Callable[[Window], Tensor]) -> Tensor | None:
        """Once all have come, the weighted mean of the windows' predictions, added in window order."""
        feeders = self._plan.feeders[self.block]
        if any((call, window) not in self.parts for window in feeders):
            return None
        parts = [self.parts.pop((call, window)) for window in feeders]
        if len(parts) == 1:
            return parts[0]
        total = parts[0].new_zeros((*parts[0].shape[:3], len(self.span), *parts[0].shape[4:]))
        mass = total.new_zeros(len(self.span), 1, total.shape[-1])
        for index, part in zip(feeders, parts, strict=True):
            window, ours = self._plan.windows[index], self._shared(index, self.span.start)
            weights = weigh(window)[self._shared(index, window.kept.start)].to(total)
            total[:, :, :, ours].addcmul_(part, weights)
            mass[ours] += weights
        return total.div_(mass)
