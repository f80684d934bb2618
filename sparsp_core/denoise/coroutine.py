"""A blocking function run as a coroutine, so that a stock sampler can pause at each of its model calls."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


class _Closed(BaseException):
    pass


@dataclass(frozen=True)
class Returned:
    value: Any


class Coroutine:
    """`body` gets a function that hands a question to the caller and waits for the answer.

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

    def _ask(self, question: Any) -> Any:
        self._events.put(question)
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
        """Start or go on. It gives the next question, or `Returned`, or raises what the body raised."""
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
