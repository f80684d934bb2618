"""Recognises a lack of memory, also one that ComfyUI would only log."""

import contextlib
import errno
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

import torch

from sparsp_core.transport.wiring import windows_lacks_memory

_PHRASES = (
    *("out of memory", "alloc_failed", "allocation_failed"),  # the CUDA runtime (AcceleratorError), cuBLAS and cuDNN
    *("allocate memory", "bad_alloc"),  # torch's allocator for RAM, and C++, on Linux
    *("not enough memory", "bad allocation"),  # and on Windows
)
_RETRYING = {"ldm", "sparsp_core"}  # folders whose code computes the same in less memory, as ComfyUI's attention does


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a card or the RAM was full. The system's own errors go by number, since their texts are translated."""
    return (
        isinstance(error, torch.cuda.OutOfMemoryError | MemoryError)
        or getattr(error, "errno", None) == errno.ENOMEM
        or windows_lacks_memory(error)
        or any(phrase in str(error).lower() for phrase in _PHRASES)
    )


class _Reraise(logging.Handler):
    thread = threading.local()

    def emit(self, record: logging.LogRecord) -> None:
        error = sys.exc_info()[1] if getattr(self.thread, "active", False) else None
        if error and is_out_of_memory(error) and _RETRYING.isdisjoint(PurePath(record.pathname).parts):
            raise error


_RERAISE = _Reraise()


def as_memory_error(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function so that a lack of memory raises MemoryError.

    Its caller takes any RuntimeError to mean that the card lacks the kernel, and says nothing.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MemoryError(str(error)) from error
            raise

    return call


@contextlib.contextmanager
def reraising_memory_errors() -> Iterator[None]:
    """Raises again any lack of memory that is caught and logged in this thread, inside the `with` block.

    ComfyUI's weight adapters log any exception and return the weight without its LoRA, and its quantised operations log
    one and round in another way.
    """
    logging.root.addHandler(_RERAISE)  # it stays, since removing it would disturb a thread that is logging
    level, active = logging.root.level, getattr(_RERAISE.thread, "active", False)
    _RERAISE.thread.active = True
    if level > logging.ERROR:
        logging.root.setLevel(logging.ERROR)
    try:
        yield
    finally:
        _RERAISE.thread.active = active
        if level > logging.ERROR:
            logging.root.setLevel(level)
