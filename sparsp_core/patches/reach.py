"""Everything that a patch can get to: its closures and objects, and the globals and class attributes that it names."""

import collections
import copyreg
import functools
import inspect
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import comfy.model_base
import comfy.model_patcher
import comfy.sd
import numpy as np
import torch

from sparsp_core.patches import origin

MODELS = (comfy.model_patcher.ModelPatcher, comfy.model_base.BaseModel, comfy.sd.VAE, comfy.sd.CLIP)
SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, type(...))
MISSING = object()
_SERVICES = (
    "_abc _contextvars _io _queue _thread aiohttp asyncio concurrent execution logging queue server threading tqdm"
)


def is_service(thing: Any) -> bool:
    """Whether this is a part of the process that decides no video, such as a logger, a lock or the server."""
    return type(thing).__module__.partition(".")[0] in _SERVICES.split()


def is_code(thing: Any) -> bool:
    descriptor = hasattr(type(thing), "__get__") and origin.is_stock(origin.globals_of(type(thing)))
    named = callable(thing) and (hasattr(thing, "__name__") or hasattr(thing, "fn"))
    return descriptor or named or isinstance(thing, types.ModuleType)


@dataclass(frozen=True, eq=False)
class Variable:
    """A name in a module's globals, or an attribute of a class, a function or one of the network's modules."""

    owner: Any
    name: str

    @property
    def value(self) -> Any:
        return (self.owner if isinstance(self.owner, dict) else vars(self.owner)).get(self.name, MISSING)

    @property
    def module(self) -> Mapping[str, Any]:
        """The globals of the module that the variable belongs to."""
        return self.owner if isinstance(self.owner, dict) else origin.globals_of(self.owner)

    def set(self, value: Any) -> None:
        if value is self.value:
            return
        if isinstance(self.owner, type):
            delattr(self.owner, self.name) if value is MISSING else setattr(self.owner, self.name, value)
        else:
            names = self.owner if isinstance(self.owner, dict) else vars(self.owner)
            names.pop(self.name) if value is MISSING else names.update({self.name: value})


def _not_stock(names: Mapping[str, Any]) -> bool:
    return not origin.is_stock(names)


class Reach:
    """A walk over all that `roots` can reach, into modules whose globals `enters` accepts but not into `known` ids.

    `things` are what it met, in an order that is the same in every process, each with the number of its parts. One that
    it meets again is there as its first place. `read` may give another value for a variable, and `words` are further
    names to look for in the modules that it meets.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        known: Container[int] = (),
        words: Iterable[str] = (),
        enters: Callable[[Mapping[str, Any]], bool] = _not_stock,
        read: Callable[[Variable], Any] = lambda variable: variable.value,
    ) -> None:
        self._known, self._enters, self._read = known, enters, read
        self.words = dict.fromkeys(words)
        self.things: list[tuple[Any, int]] = []
        self.code: list[types.CodeType] = []
        self.unreadable: list[Any] = []
        self.owners: list[Any] = []  # of attributes: classes, functions and the known objects
        self._modules: list[dict[str, Any]] = []
        self._variables: dict[tuple[int, str], Variable] = {}
        self._places: dict[int, int] = {}
        unseen = list(roots)
        while unseen:
            self._visit(unseen[::-1])
            unseen = [value for names in self._modules for value in self._values(names, list(self.words))]

    @property
    def variables(self) -> list[Variable]:
        return list(self._variables.values())

    def _visit(self, stack: list[Any]) -> None:
        while stack:
            if id(thing := stack.pop()) in self._places:
                self.things.append((self._places[id(thing)], -1))
                continue
            if not isinstance(thing, (*SCALARS, tuple, frozenset)):
                self._places[id(thing)] = len(self.things)
            parts = self._parts(thing)
            self.things.append((thing, len(parts)))
            stack += reversed(parts)

    def _values(self, owner: Any, names: Iterable[str]) -> list[Any]:
        """Records the owner's variables that are new, and returns the name and the value of each."""
        parts = []
        for variable in (Variable(owner, name) for name in names if (id(owner), name) not in self._variables):
            value, special = variable.value, variable.name.startswith("__")
            if value is not MISSING and (not special or isinstance(value, types.FunctionType)):
                self._variables[id(owner), variable.name] = variable
                parts += [variable.name, self._read(variable)]
        return parts

    def _function(self, function: types.FunctionType) -> list[Any]:
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        parts = [function.__qualname__, *cells, function.__defaults__, *(function.__kwdefaults__ or {}).values()]
        if not self._enters(function.__globals__):
            of_torch = function.__globals__.get("__name__", "").startswith("torch")
            return [function.__qualname__, vars(function).get("__wrapped__")] if of_torch else parts
        self.code.append(code := function.__code__)
        self.owners.append(function)
        self.words |= dict.fromkeys(origin.words(code))
        imported = [sys.modules.get(name) for name in origin.words(code, "IMPORT_NAME")]
        read = self._values(function.__globals__, origin.words(code, "LOAD_GLOBAL", "STORE_GLOBAL"))
        return [*parts, code, *filter(None, imported), *read, *self._values(function, vars(function))]

    def _object(self, thing: Any) -> list[Any]:
        kind: Any = type(thing)
        if is_code(thing) and origin.is_stock(origin.globals_of(kind)):  # a builtin, or a cache or Triton around code
            inner = [inspect.getattr_static(thing, name, None) for name in ("__wrapped__", "fn", "func")]
            return [
                str(getattr(thing, "__name__", "")),
                *(each for each in inner if isinstance(each, types.FunctionType)),
            ]
        own = [part for item in vars(thing).items() for part in item] if hasattr(thing, "__dict__") else []
        if hasattr(thing, "__dict__") and kind.__new__ is object.__new__ and not hasattr(kind, "__slots__"):
            return [kind, *own]
        try:
            reduced = copyreg.dispatch_table[kind](thing) if kind in copyreg.dispatch_table else thing.__reduce_ex__(4)
        except Exception:  # any object's own code runs here
            self.unreadable += [] if callable(thing) else [thing]
            return [kind, *own]
        return [kind, reduced] if isinstance(reduced, str) else [kind, *reduced[1:3], *own]

    def _parts(self, thing: Any) -> list[Any]:
        parts: list[Any] = []
        if id(thing) in self._known:
            self.owners.append(thing)
        elif isinstance(thing, (*SCALARS, *MODELS, torch.Tensor, uuid.UUID)) or is_service(thing):
            pass
        elif isinstance(thing, Mapping):
            parts = [part for item in thing.items() for part in item]
        elif isinstance(thing, list | tuple | collections.deque | set | frozenset):
            parts = sorted(thing, key=repr) if isinstance(thing, set | frozenset) else list(thing)
        elif isinstance(thing, np.ndarray):
            parts = [str(thing.dtype), thing.shape, thing.tolist() if thing.dtype.hasobject else thing.tobytes()]
        elif isinstance(thing, torch.Generator):
            parts = [thing.get_state()]
        elif isinstance(thing, weakref.ref):
            parts = [thing()]
        elif isinstance(thing, types.CodeType):
            parts = [thing.co_code, thing.co_consts, thing.co_names]
        elif isinstance(thing, types.FunctionType):
            parts = self._function(thing)
        elif isinstance(thing, types.MethodType | classmethod | staticmethod):
            parts = [thing.__func__, getattr(thing, "__self__", None)]
        elif isinstance(thing, functools.partial):
            parts = [thing.func, thing.args, *(part for item in thing.keywords.items() for part in item)]
        elif isinstance(thing, property):
            parts = [thing.fget, thing.fset]
        elif isinstance(thing, types.ModuleType):
            self._modules += [vars(thing)] * self._enters(vars(thing))
        elif not isinstance(thing, type):
            parts = self._object(thing)
        elif self._enters(origin.globals_of(thing)):
            self.owners.append(thing)
            parts = [thing.__qualname__, *thing.__bases__, *self._values(thing, list(vars(thing)))]
        else:
            parts = [thing.__qualname__]
        return parts
