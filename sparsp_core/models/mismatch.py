"""Turns unexpected exceptions from an unfamiliar ComfyUI into reasons to leave a model or a VAE to ComfyUI.

The pack reads the insides of ComfyUI's networks, which change without notice. So an exception that nobody foresaw
becomes the reason why a model or a VAE is left to ComfyUI. If the user's input caused it, ComfyUI then says so.
"""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from sparsp_core.errors import InputError, RequestError, WorkerError
from sparsp_core.out_of_memory import is_out_of_memory

NEWER = "A newer SparSP may know it."
LOGGED = "SparSP met an exception that it did not foresee."
_OF_INTERFACES = (AttributeError, TypeError, KeyError, ImportError, NotImplementedError)


class UnfitError(InputError):
    """The pool cannot run this model. SparSP Model then runs it as stock would, and the samplers refuse it."""

    def __init__(self, reason: str, fix: str = "Bypass that node to use the pool.") -> None:
        told = f"{reason}. {fix}".strip()
        super().__init__(f"{told} SparSP Model with a stock sampler runs it as it is, on one card.")
        self.reason, self.fix = reason, fix


class MismatchError(UnfitError):
    """A model or a ControlNet raised an exception that its adapter did not foresee."""

    def __init__(self, name: str, error: Exception) -> None:
        super().__init__(f"This ComfyUI's {name} failed with SparSP's adapter ({cause(error)})", NEWER)
        self.lasting = is_lasting(error)


class UnfitVaeError(Exception):
    """The workers cannot decode with a VAE. The message continues a sentence that begins with "The vae"."""


def cause(error: Exception) -> str:
    text = error.cause if isinstance(error, RequestError) else f"{type(error).__name__}: {error}"
    return text.partition("\n")[0]


def is_lasting(error: Exception) -> bool:
    """Whether the error shows that the host's code differs, so that other inputs or another try would fail too."""
    return any(cause(error).startswith(f"{kind.__name__}:") for kind in _OF_INTERFACES)


def of_vae(error: Exception) -> UnfitVaeError:
    where = "on a worker" if isinstance(error, RequestError) else "with SparSP's adapter"
    return UnfitVaeError(f"failed {where} ({cause(error)})")


def _is_foreseen(error: Exception) -> bool:
    """Whether the error has its own handling: the pack's own, a Cancel (an Exception on older hosts) or no memory."""
    own = isinstance(error, InputError | WorkerError | UnfitVaeError) and not isinstance(error, RequestError)
    return own or type(error).__name__ == "InterruptProcessingException" or is_out_of_memory(error)


@contextlib.contextmanager
def raised_as(unfit: Callable[[Exception], Exception]) -> Iterator[None]:
    """Logs an exception that was not foreseen, and raises what `unfit` makes of it."""
    try:
        yield
    except Exception as error:
        if _is_foreseen(error):
            raise
        logging.warning(LOGGED, exc_info=error)
        raise unfit(error) from error


def of_model(name: str) -> contextlib.AbstractContextManager[None]:
    return raised_as(functools.partial(MismatchError, name))


class Adapter:
    """The base of all adapters. Its public methods raise `_unfit`'s error in place of an unforeseen one."""

    def _unfit(self, error: Exception) -> Exception:
        raise NotImplementedError

    if not TYPE_CHECKING:  # or mypy would take any name for an attribute

        def __getattribute__(self, name: str) -> Any:
            found = super().__getattribute__(name)
            return raised_as(self._unfit)(found) if inspect.ismethod(found) and not name.startswith("_") else found
