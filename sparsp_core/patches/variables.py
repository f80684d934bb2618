"""The globals and class attributes that patches use: which of them a node has set, and copies of their values."""

import contextlib
import copy
import linecache
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch

from sparsp_core.patches import origin
from sparsp_core.patches.private_copy import private_copy
from sparsp_core.patches.reach import MISSING, MODELS, SCALARS, Reach, Variable, is_code, is_service
from sparsp_core.transport.values import is_plain
from sparsp_core.weights.checksum import checksums


def is_data(value: Any) -> bool:
    return is_plain(value) or (not is_code(value) and hasattr(value, "__dict__") and is_plain(vars(value)))


def is_cache(variable: Variable, written: Container[str]) -> bool:
    """Whether a variable begins empty, and the patch's own code fills it."""
    at_import = origin.at_import(variable.owner, variable.name) or [None]
    return variable.name in written and any(each in (None, {}) for each in at_import)


def is_set(variable: Variable) -> bool:
    """Whether a variable may hold another value than the import of its module gave it."""
    value, at_import = variable.value, origin.at_import(variable.owner, variable.name)
    if is_service(value):
        return False
    if origin.COMPUTED not in at_import and (at_import or not is_code(value)):
        return repr(value) not in map(repr, at_import)
    if is_code(value):
        return (
            not origin.is_by_value(variable.module)
            and hasattr(value, "__globals__")
            and origin.is_by_value(value.__globals__)
        )
    if origin.is_by_value(variable.module):
        return True
    # What a library has found out about ComfyUI's card on import, each worker finds out about its own.
    of_card = any("cuda" in line for line in linecache.getlines(variable.module.get("__file__") or ""))
    setting = isinstance(value, float) or hasattr(value, "__dict__") or origin.is_assigned_by_a_pack(variable.name)
    return is_data(value) and (not of_card or setting)


def of_libraries(imported: Iterable[Any], words: Iterable[str]) -> tuple[list[Variable], set[str]]:
    """The variables that libraries' functions, classes and modules reach, and the names that their code assigns."""
    reach = Reach(
        imported, words=words, enters=lambda names: not origin.is_stock(names) and not origin.is_by_value(names)
    )
    importable = (each for each in reach.variables if "<" not in getattr(each.owner, "__qualname__", ""))
    return list(importable), {name for code in reach.code for name in origin.assigned(code)}


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, (*SCALARS, torch.Tensor)):
        yield path, value
    elif len(path) < 4 and not is_code(value) and not is_service(value):
        ordered = enumerate(value) if hasattr(value, "append") or isinstance(value, tuple) else None
        for key, part in (
            value.items() if isinstance(value, dict) else ordered or getattr(value, "__dict__", {}).items()
        ):
            yield from _leaves(part, (*path, "next" if ordered and not isinstance(value, tuple) else "", key))


def _copied(values: list[Any]) -> list[Any]:
    copies = iter(private_copy([each for each in values if not is_code(each) and not is_service(each)], MODELS))
    return [each if is_code(each) or is_service(each) else next(copies) for each in values]


class Values:
    """The values of some variables at one moment, as copies that nothing else has."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.variables = variables
        self.values = _copied(self._read())

    def copy(self) -> "Values":
        replica = copy.copy(self)
        replica.values = _copied(self.values)
        return replica

    def take(self, other: "Values", indices: Iterable[int]) -> None:
        for index in indices:
            self.values[index] = _copied([other.values[index]])[0]

    def _read(self) -> list[Any]:
        return [variable.value for variable in self.variables]

    def _write(self, values: Sequence[Any]) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            variable.set(value)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Gives the variables these values inside the block, and keeps here what the block makes of them."""
        outside = self._read()
        self._write(self.values)
        try:
            yield
        finally:
            self.values = self._read()
            self._write(outside)

    def changed(self, filling_counts: bool = True) -> list[int]:
        """Returns the indices of the variables that differ.

        Without `filling_counts`, a cache that has gained no activations does not count.
        """
        return [
            index
            for index, (then, now) in enumerate(zip(self.values, self._read(), strict=True))
            if _differ(dict(_leaves(then)), dict(_leaves(now)), filling_counts)
        ]

    def restore(self) -> None:
        for index in self.changed():
            self.variables[index].set(self.values[index])


def _differ(then: dict[Any, Any], now: dict[Any, Any], filling_counts: bool) -> bool:
    def compared(leaf: Any) -> Any:
        return checksums([leaf]) if isinstance(leaf, torch.Tensor) else repr(leaf)

    then = {path: leaf for path, leaf in then.items() if leaf is not None}
    new = [(path, leaf) for path, leaf in now.items() if path not in then and leaf is not None]
    if any(
        filling_counts or "next" in path or (torch.is_tensor(leaf) and leaf.is_floating_point()) for path, leaf in new
    ):
        return True
    return any(now.get(path) is not leaf and compared(now.get(path)) != compared(leaf) for path, leaf in then.items())


def of_patches(reach: Reach) -> list[Variable]:
    """Returns the variables where patches in ComfyUI's process may keep state, also those that are not set yet."""
    found = [each for each in reach.variables if origin.is_by_value(each.module) or is_data(each.value)]
    named = {(id(each.owner), each.name) for each in reach.variables}
    for name in dict.fromkeys(name for code in reach.code for name in origin.words(code, "STORE_ATTR")):
        further = (Variable(owner, name) for owner in reach.owners if (id(owner), name) not in named)
        found += [each for each in further if each.value is MISSING or isinstance(each.owner, torch.nn.Module)]
    return [each for each in found if not is_code(each.value) and not is_service(each.value)]
