"""A block's state, from its sampler's first query until no window needs anything of it but its finished latents."""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from sparsp_core.blocks.sampler import ModelQuery, Sampler
from sparsp_core.planner.windows import Plan, Window


class BlockState:
    """One block's sampler, queries and predictions. `sampler` awaits the answer to `call`, or is None if finished."""

    def __init__(self, plan: Plan, block: int, sampler: Sampler | None) -> None:
        self._plan, self.block, self.span = plan, block, plan.blocks[block]
        self.sampler, self.call = sampler, 0
        self.queries: dict[int, ModelQuery] = {}  # by call, while a window may need them
        self.states: dict[int, Tensor] = {}  # their x
        self.parts: dict[tuple[int, int], Tensor] = {}  # predictions for this block, by call and window

    def asked(self, call: int, query: ModelQuery, x: Tensor) -> None:
        self.call, self.states[call], self.queries[call] = call, x, dataclasses.replace(query, x=x)

    def forget_before(self, call: int) -> None:
        for old in [asked for asked in self.states if asked < call]:
            del self.states[old]
            self.queries.pop(old, None)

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
        """Returns the weighted mean of the windows' predictions, added in window order, or None until all have come."""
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
