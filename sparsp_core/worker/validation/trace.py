"""Traces the path that a patch's code takes. Two calls with the same path and numbers need only one validation."""

import contextlib
import hashlib
import sys
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch

from sparsp_core.patches import origin

_DEPTH = 3
_BATCH = 16  # a longer tensor is not a noise level for each item


def _numbers(values: Iterable[Any], words: Iterable[str], depth: int = _DEPTH) -> Iterator[Any]:
    """The scalars among the values, and those under their keys and attributes that are among the `words`."""
    for value in values:
        if isinstance(value, int | float | str):
            yield value
        elif isinstance(value, torch.Tensor):
            yield from value.tolist() if value.ndim == 1 and len(value) <= _BATCH and depth < _DEPTH else ()
        elif depth and not isinstance(value, types.ModuleType):
            named = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            yield from _numbers([named[word] for word in words if word in named], words, depth - 1)


class Trace:
    """A context manager that records each instruction of the `code` that this thread runs."""

    def __init__(self, code: Container[types.CodeType]) -> None:
        self._code, self._steps, self._numbers = code, list[Any](), list[Any]()

    def __enter__(self) -> "Trace":
        self._earlier = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no such events unless a frame has asked before
        sys.settrace(self._call)
        return self

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._earlier)

    def _call(self, frame: types.FrameType, *_: Any) -> Any:
        if frame.f_code not in self._code:
            return None
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        closure = (frame.f_locals.get(name) for name in frame.f_code.co_freevars)
        arguments = (frame.f_locals.get(name) for name in frame.f_code.co_varnames)
        self._steps.append(frame.f_code.co_name)
        self._numbers += _numbers([*closure, *arguments], origin.words(frame.f_code))
        return self._step

    def _step(self, frame: types.FrameType, event: str, _: Any) -> Any:
        self._steps.append(frame.f_lasti)
        return self._step

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        steps, numbers = len(self._steps), len(self._numbers)
        yield
        del self._steps[steps:], self._numbers[numbers:]

    def __bool__(self) -> bool:
        return bool(self._steps)

    def digest(self, with_numbers: bool) -> str:
        return hashlib.sha256(repr([self._steps, self._numbers * with_numbers]).encode()).hexdigest()[:16]
