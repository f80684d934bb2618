"""Copies of functions and objects that share no state with the original, so that each block can have its own."""

import collections
import contextlib
import copy
import copyreg
import enum
import functools
import random
import sys
import types
from typing import Any

import numpy as np
import torch

LARGEST_COPIED = 1 << 20  # elements; a larger tensor was handed in to be read, like a mask or a guide
_SHARED_MODULES = {*sys.stdlib_module_names, "torch", "numpy"}


def _slots(thing: Any) -> list[str]:
    names: list[str] = copyreg._slotnames(type(thing))  # type: ignore[attr-defined]
    return [name for name in names if hasattr(thing, name)]


def _is_copied(thing: Any, shared: tuple[type, ...]) -> bool:
    """Whether this is a plain object of someone's own class. One with a finalizer owns something outside Python."""
    if isinstance(thing, (type, enum.Enum, torch.nn.Module, *shared)) or hasattr(type(thing), "__del__"):
        return False
    foreign = type(thing).__module__.partition(".")[0] not in _SHARED_MODULES
    return (hasattr(thing, "__dict__") or bool(_slots(thing))) and (foreign or isinstance(thing, types.SimpleNamespace))


def _is_global(function: types.FunctionType) -> bool:
    """Whether a function is its module's own, and has no default value to remember things in."""
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    own = getattr(sys.modules.get(function.__module__), function.__qualname__, None) is function
    return own and not any(isinstance(value, dict | list) for value in defaults)


class _Copier:
    def __init__(self, shared: tuple[type, ...], largest: float) -> None:
        self._shared, self._largest = shared, largest
        self._copies: dict[int, Any] = {}

    def _begin(self, thing: Any, replica: Any) -> Any:
        """Note a copy before its content is made, which may lead back to it."""
        self._copies[id(thing)] = replica
        return replica

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        cells = function.__closure__ or ()
        new = [cell for cell in cells if id(cell) not in self._copies]
        closure = tuple(self._copies.setdefault(id(cell), types.CellType()) for cell in cells)
        replica = self._begin(function, types.FunctionType(function.__code__, function.__globals__, closure=closure))
        for cell in new:
            with contextlib.suppress(ValueError):  # the variable has no value yet
                self._copies[id(cell)].cell_contents = self.of(cell.cell_contents)
        replica.__defaults__, replica.__kwdefaults__ = self.of(function.__defaults__), self.of(function.__kwdefaults__)
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(replica, name, getattr(function, name))
        vars(replica).update(self.of(vars(function)))
        return replica

    def of(self, thing: Any) -> Any:
        if id(thing) in self._copies:
            return self._copies[id(thing)]
        replica = thing
        if isinstance(thing, types.FunctionType) and not _is_global(thing):
            replica = self._function(thing)
        elif isinstance(thing, types.MethodType):
            replica = types.MethodType(self.of(thing.__func__), self.of(thing.__self__))
        elif isinstance(thing, functools.partial):
            replica = functools.partial(self.of(thing.func), *self.of(thing.args), **self.of(thing.keywords))
        elif type(thing) is tuple:
            replica = tuple(map(self.of, thing))
        elif isinstance(thing, dict | list | collections.deque):
            replica = self._begin(thing, copy.copy(thing))
            for key, value in thing.items() if isinstance(thing, dict) else enumerate(thing):
                replica[key] = self.of(value)
        elif isinstance(thing, torch.Tensor) and thing.numel() <= self._largest:
            replica = self._begin(thing, thing.clone())
        elif isinstance(thing, torch.Generator):
            replica = self._begin(thing, torch.Generator(thing.device).set_state(thing.get_state()))
        elif type(thing) is set:
            replica = self._begin(thing, set())
            replica.update(map(self.of, thing))
        elif isinstance(thing, np.ndarray | random.Random):
            replica = self._begin(thing, copy.copy(thing))
        elif _is_copied(thing, self._shared):
            replica = self._begin(thing, copy.copy(thing))
            own = getattr(thing, "__dict__", {})
            getattr(replica, "__dict__", {}).update({name: self.of(value) for name, value in own.items()})
            for name in _slots(thing):
                object.__setattr__(replica, name, self.of(getattr(thing, name)))
        return replica


def private_copy(thing: Any, shared: tuple[type, ...] = (), largest: float = LARGEST_COPIED) -> Any:
    """Returns a deep copy that includes closures. Networks, `shared` types, classes and globals are not copied."""
    return _Copier(shared, largest).of(thing)
