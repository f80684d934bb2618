"""Which way a patch's code takes. Two calls that take the same way, with the same numbers, need only one proof."""

import contextlib
import hashlib
import sys
import types
from collections.abc import Container, Iterator
from typing import Any


class Trace:
    """While it is entered, it notes each instruction that this thread runs of the `code`."""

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
        arguments = (frame.f_locals.get(name) for name in frame.f_code.co_varnames[: frame.f_code.co_argcount])
        self._steps.append(frame.f_code.co_name)
        self._numbers += [value for value in (*closure, *arguments) if isinstance(value, int | float | str)]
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
