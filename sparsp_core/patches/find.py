"""Finds the patches that a MODEL does not list: changes to the network's modules, and to the code that they call."""

import contextlib
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management as memory
import torch

from sparsp_core import comfy_compat
from sparsp_core.models.loading.loras import PREFIX
from sparsp_core.models.mismatch import UnfitError
from sparsp_core.patches import kernels, origin
from sparsp_core.patches.reach import MISSING, SCALARS, Reach, Variable, is_code
from sparsp_core.patches.snapshot import AT_START, of_networks

_ONLY_PASSED = ("comfy", "torch", "torch.nn")  # packages on the way to the others
_OF_TORCH = frozenset(vars(torch.nn.Module()))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


_built: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()


@dataclass
class Found:
    """The unlisted patches of a MODEL. `attributes` are by path, and a hook is a path, a kind and its arguments."""

    attributes: dict[str, Any] = field(default_factory=dict)
    hooks: list[tuple[str, str, Any, dict[str, bool]]] = field(default_factory=list)
    variables: list[tuple[Any, str, Any]] = field(default_factory=list)  # a module's name or a class, a name, a value

    def ids(self) -> set[tuple[Any, ...]]:
        found = [*self.attributes.items(), *(hook[:3] for hook in self.hooks), *self.variables]
        return {(*where, value if isinstance(value, SCALARS) else id(value)) for *where, value in found}


def _as_built(patcher: Any) -> dict[str, Any]:
    """The modules of a network like this one that no node has touched, as a worker builds it."""
    if patcher.model not in _built:
        blank = patcher.model.model_config.get_model({}, "", device=torch.device("meta"))
        _built[patcher.model] = dict(blank.diffusion_model.named_modules(remove_duplicate=False))
    return _built[patcher.model]


def _same(value: Any, built: Any) -> bool:
    if value is built or isinstance(built, torch.device | torch.nn.Module) or getattr(built, "is_meta", False):
        return True
    if isinstance(built, type):  # ComfyUI makes its quantised operations anew for each model
        return isinstance(value, type) and repr(value) == repr(built)
    if hasattr(built, "__code__"):
        return getattr(value, "__code__", None) is built.__code__
    if isinstance(built, torch.Tensor):
        return isinstance(value, torch.Tensor) and value.cpu().equal(built.cpu())
    if not _same(type(value), type(built)):
        return False
    if isinstance(built, dict):
        return value.keys() == built.keys() and all(_same(value[key], each) for key, each in built.items())
    if isinstance(built, list | tuple):
        return len(value) == len(built) and all(map(_same, value, built))
    return _same(vars(value), vars(built)) if hasattr(built, "__dict__") else repr(value) == repr(built)


def _set_by_itself(kind: type) -> set[str]:
    """The attributes that a module's own methods set after it is built, such as caches."""
    methods = (each for base in kind.__mro__ for name, each in vars(base).items() if name != "__init__")
    own = (each for each in methods if isinstance(each, types.FunctionType) and origin.is_stock(each.__globals__))
    return {name for method in own for name in origin.words(method.__code__, "STORE_ATTR")}


def _is_other_method(module: Any, name: str, value: Any) -> bool:
    """Whether a method was replaced. ComfyUI takes an object patch off by setting the module's own in its place."""
    return getattr(value, "__func__", None) is not getattr(type(module), name) or value.__self__ is not module


def _is_changed(module: Any, built: Any, name: str, value: Any) -> bool:
    if name not in vars(built):
        own = getattr(type(module), name, MISSING)
        if callable(own):
            return _is_other_method(module, name, value)
        return own is not MISSING and not comfy_compat.can_cast(module) and not _same(value, own)
    ours = not comfy_compat.can_cast(module) or name in getattr(
        module, "__constants__", ()
    )  # the rest is the patcher's
    return ours and not _same(value, vars(built)[name])


def _changed_in_controlnet(module: Any, built: Any) -> Iterator[Any]:
    """Yields a ControlNet's modules that differ from new ones. Its dtype and operations are its loader's choice."""
    own = {name: value for name, value in vars(module).items() if name not in _OF_TORCH | {"dtype"}}
    if (
        (not comfy_compat.can_cast(built) and type(module) is not type(built))
        or module._modules.keys() != built._modules.keys()
        or any(getattr(module, kind) for kind in _HOOKS)
        or any(_is_changed(module, built, *item) and item[0] not in _set_by_itself(type(built)) for item in own.items())
    ):
        yield module
        return
    for name, child in module._modules.items():
        yield from () if child is built._modules[name] else _changed_in_controlnet(child, built._modules[name])


def _sources(code: Any) -> Iterator[Mapping[str, Any]]:
    """Yields the globals of the modules that define this code, and of those that define what it wraps."""
    named = isinstance(code, types.FunctionType | types.ModuleType | type)
    yield origin.globals_of(code if named else type(code))
    for name in () if isinstance(code, types.ModuleType | type) else ("func", "__func__", "__wrapped__"):
        if (inner := getattr(code, name, None)) is not None and callable(inner):
            yield from _sources(inner)


class Finder:
    """Finds a MODEL's unlisted patches in one run. `find` runs before every model call, as a wrapper may patch too."""

    def __init__(self, patcher: Any, sides: Iterable[tuple[Any, Any]]) -> None:
        self._patcher, self._built = patcher, _as_built(patcher)
        self._controlnets = list(sides)
        of_controlnets = (module for _, built in self._controlnets for module in built.modules())
        kinds = dict.fromkeys(map(type, (*self._built.values(), *of_controlnets)))
        reach = Reach(kinds, enters=of_networks)
        own = {name for code in reach.code for name in origin.words(code, "STORE_GLOBAL")}
        reached = (each for each in reach.variables if each.module.get("__name__") not in _ONLY_PASSED)
        self._variables = [
            each for each in reached if each.name not in own and type(each.owner) is not types.FunctionType
        ]
        self._classes = [each for each in reach.owners if id(each) in AT_START and each.__module__.startswith("comfy")]
        self._stock: dict[Variable, Any] = {}  # those that were found to be no patch, with their values then

    def _is_patch(self, variable: Variable) -> bool:
        value, (_, at_start) = variable.value, AT_START.get(id(variable.owner), (None, {}))
        earlier = at_start.get(variable.name, value)
        if not callable(value) and not is_code(value):
            return isinstance(value, SCALARS) and value != earlier
        if variable.module["__name__"].startswith("torch"):  # which patches itself, when it compiles
            return not all(map(origin.is_stock, _sources(value)))
        return value is not earlier or any(
            origin.is_by_value(names) and not origin.is_stock(names) for names in _sources(value)
        )

    def _in_code(self) -> Iterator[tuple[Any, str, Any]]:
        added = [Variable(kind, name) for kind in self._classes for name in vars(kind).keys() - AT_START[id(kind)][1]]
        for variable in [*self._variables, *(each for each in added if callable(each.value))]:
            if self._stock.get(variable, MISSING) is variable.value:
                continue
            if variable not in added and not self._is_patch(variable):
                self._stock[variable] = variable.value
            elif "<locals>" in getattr(variable.owner, "__qualname__", ""):
                raise UnfitError(f"A node has replaced {variable.owner.__name__}.{variable.name} for this model")
            else:
                owner = variable.owner
                yield owner["__name__"] if isinstance(owner, dict) else owner, variable.name, variable.value

    def _in_module(self, found: Found, path: str, module: Any) -> None:
        built, prefix, backups = self._built[path], path and f"{path}.", self._patcher.object_patches_backup

        def own(items: Mapping[str, Any]) -> dict[str, Any]:
            """Returns the module's own values, since a clone's object patches may be in place just now."""
            return {name: backups.get(PREFIX + prefix + name, value) for name, value in items.items()}

        if not _same(type(module), type(built)):
            found.attributes[f"{prefix}__class__"] = type(module)
        for name, value in own(vars(module)).items():
            if name not in _OF_TORCH and _is_changed(module, built, name, value):
                found.attributes |= {} if name in _set_by_itself(type(built)) else {prefix + name: value}
        for kind in _HOOKS:
            for key, hook in getattr(module, kind).items():
                more = {"with_kwargs": key in getattr(module, f"{kind}_with_kwargs")}
                found.hooks.append((path, f"register{kind.removesuffix('s')}", hook, more))
        children = own(module._modules)
        for name in dict.fromkeys([*children, *built._modules]):
            child, original = children.get(name), built._modules.get(name)
            if child is original or kernels.is_one(child):
                continue
            if original is not None and any(_same(base, type(original)) for base in type(child).__mro__):
                self._in_module(found, prefix + name, child)
                continue
            if child is None or any(each is not None and each.state_dict() for each in (child, original)):
                raise UnfitError(f"A node has replaced the network's {prefix}{name}, which has weights")
            found.attributes[prefix + name] = child

    def find(self) -> Found:
        if any(getattr(torch.nn.modules.module, f"_global{kind}") for kind in _HOOKS):
            raise UnfitError("A node has put a hook on all of torch's modules")
        for module in (module for controlnet in self._controlnets for module in _changed_in_controlnet(*controlnet)):
            raise UnfitError(f"A node has changed a ControlNet's {type(module).__name__}")
        found = Found(variables=list(self._in_code()))
        with contextlib.ExitStack() as ejected:
            for loaded in memory.loaded_models():  # a clone that stock has run keeps its injections in place
                if loaded is not None and loaded.model is self._patcher.model and loaded.is_injected:
                    ejected.enter_context(loaded.use_ejected())
            network = self._patcher.object_patches_backup.get(PREFIX.rstrip("."), self._patcher.model.diffusion_model)
            self._in_module(found, "", network)
        return found

    def added(self, modules: Mapping[str, Any], code: Sequence[types.CodeType]) -> dict[str, Any]:
        """The attributes that nodes have left on the modules, and that this code names and does not set itself."""
        words = {word for each in code for word in origin.words(each)}
        words -= {word for each in code for word in origin.words(each, "STORE_ATTR")}
        return {
            f"{path}.{name}".lstrip("."): vars(module)[name]
            for path, module in modules.items()
            if path in self._built
            for name in sorted(words.intersection(vars(module)) - vars(self._built[path]).keys())
            if not hasattr(type(module), name)
        }
