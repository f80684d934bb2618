"""A block's stock sampler as a coroutine, which pauses at each model call and can be saved and restored there."""

import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsp_core.blocks.tracker import OtherSamplerError, Snapshot, Tracker


class _Closed(BaseException):
    pass


@dataclass(frozen=True)
class Returned:
    value: Any


class Coroutine:
    """Runs `body` as a coroutine, giving it a function that hands a query to the caller and waits for the answer.

    It has a thread, but never runs while its caller does. It has its own state of torch's random generator.
    """

    def __init__(self, body: Callable[[Callable[[Any], Any]], Any], random_state: torch.Tensor) -> None:
        self._random_state = random_state
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(body,), name="sparsp-sampler", daemon=True)
        self._thread.start()

    def _wait(self) -> Any:
        if isinstance(answer := self._answers.get(), _Closed):
            raise answer
        return answer

    def _ask(self, query: Any) -> Any:
        self._events.put(query)
        return self._wait()

    def _run(self, body: Callable[[Callable[[Any], Any]], Any]) -> None:
        try:
            self._wait()
            with torch.inference_mode():
                self._events.put(Returned(body(self._ask)))
        except _Closed:
            pass
        except BaseException as error:
            self._events.put(error)

    def send(self, answer: Any = None) -> Any:
        """Starts or resumes the body. Returns its next query or `Returned`, or raises what it raised."""
        outside = torch.get_rng_state()
        torch.set_rng_state(self._random_state)
        self._answers.put(answer)
        event = self._events.get()
        self._random_state = torch.get_rng_state()
        torch.set_rng_state(outside)
        if isinstance(event, BaseException):
            raise event
        return event

    def close(self) -> None:
        self._answers.put(_Closed())
        self._thread.join()


@dataclass(frozen=True)
class ModelQuery:
    """A sampler's request for a prediction. It is answered with the predictions of the wanted `branches`, stacked.

    `x` is the sampler's own tensor, which it may change once it has the answer.
    """

    x: Tensor
    sigma: Tensor
    expert: int
    step: int
    branches: tuple[bool, ...]
    options: Any = None


Ask = Callable[[ModelQuery], Tensor]
Stepped = Callable[[int, Tensor | None], None]  # the steps done, and an estimate of the clean latents if there is one


class Sampler(Coroutine):
    """One block's sampler. `body` gets functions to query the model and report steps, and returns the final latents."""

    def __init__(self, body: Callable[[Ask, Stepped], Tensor], random_state: Tensor, stepped: Stepped) -> None:
        self.tracker, self._stepped, self._made_up = Tracker(), stepped, False
        super().__init__(lambda ask: self._tracked(body, ask), random_state)

    def _tracked(self, body: Callable[[Ask, Stepped], Tensor], ask: Ask) -> Tensor:
        def answer(query: ModelQuery) -> Tensor:
            with self.tracker.paused():
                own = ask(query).to(query.x.device, copy=True, memory_format=torch.contiguous_format)
            self.tracker.follow(own, "prediction")
            return own

        with self.tracker:
            return body(answer, self._report)

    def _report(self, steps: int, estimate: Tensor | None) -> None:
        with self.tracker.paused():  # what the listener computes is no part of the sampler
            self._stepped(steps, None if self._made_up else estimate)

    def catch_up(self, call: int, snapshot: Snapshot) -> Iterator[ModelQuery]:
        """Brings a fresh sampler to this call, and yields its queries on the way. Only the last has the right `x`."""
        self.tracker.dictate(snapshot)
        self._made_up, answer = True, None
        for asked in range(call + 1):
            if not isinstance(query := self.send(answer), ModelQuery):
                raise OtherSamplerError("the sampler ends earlier than the one that was saved")
            if asked == call:
                self.tracker.overwrite(snapshot)
                self._made_up = False
            yield query
            answer = query.x.expand(sum(query.branches), *query.x.shape)
