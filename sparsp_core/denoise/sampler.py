"""A block's sampler: a coroutine that asks for predictions, and that can be saved and brought back between them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsp_core.denoise.coroutine import Coroutine
from sparsp_core.denoise.tracker import OtherSamplerError, Snapshot, Tracker


@dataclass(frozen=True)
class Question:
    """A sampler's model call. It is answered with the predictions of the wanted `branches`, stacked.

    `x` is the sampler's own tensor, which it may change once it has the answer.
    """

    x: Tensor
    sigma: Tensor
    expert: int
    step: int
    branches: tuple[bool, ...]
    options: Any = None


Ask = Callable[[Question], Tensor]
Stepped = Callable[[int, Tensor | None], None]  # the steps done, and an estimate of the clean latents if there is one


class Sampler(Coroutine):
    """`body` is given functions to ask with and to report each step with, and returns the finished latents."""

    def __init__(self, body: Callable[[Ask, Stepped], Tensor], random_state: Tensor, stepped: Stepped) -> None:
        self.tracker, self._stepped, self._made_up = Tracker(), stepped, False
        super().__init__(lambda ask: self._tracked(body, ask), random_state)

    def _tracked(self, body: Callable[[Ask, Stepped], Tensor], ask: Ask) -> Tensor:
        def answer(question: Question) -> Tensor:
            with self.tracker.paused():
                own = ask(question).to(question.x.device, copy=True, memory_format=torch.contiguous_format)
            self.tracker.follow(own, "prediction")
            return own

        with self.tracker:
            return body(answer, self._report)

    def _report(self, steps: int, estimate: Tensor | None) -> None:
        with self.tracker.paused():  # what the listener computes is no part of the sampler
            self._stepped(steps, None if self._made_up else estimate)

    def catch_up(self, call: int, snapshot: Snapshot) -> Iterator[Question]:
        """Bring a fresh sampler to this call, and give its questions on the way. Only the last has the right `x`."""
        self.tracker.dictate(snapshot)
        self._made_up, answer = True, None
        for asked in range(call + 1):
            if not isinstance(question := self.send(answer), Question):
                raise OtherSamplerError("the sampler ends earlier than the one that was saved")
            if asked == call:
                self.tracker.overwrite(snapshot)
                self._made_up = False
            yield question
            answer = question.x.expand(sum(question.branches), *question.x.shape)
