"""One version of a model's patch set on a worker. It is in place only during a model call or a validation."""

import contextlib
import functools
import importlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsp_core import comfy_compat
from sparsp_core.out_of_memory import is_out_of_memory
from sparsp_core.patches import kernels, origin, variables
from sparsp_core.patches.patch_set import PatchSet
from sparsp_core.patches.reach import Reach, Variable
from sparsp_core.pool.model_requests import SendPatches, StateError
from sparsp_core.worker.stage import Stage

_BOUND = ("_parameters", "_buffers")  # they change as weights come and go
_STATE = "keeps state inside the network from one call to the next"


def _pickles() -> Any:
    """Imports `patches.pickles` on demand, so that a worker needs no cloudpickle until it gets patches."""
    return importlib.import_module("sparsp_core.patches.pickles")


def _as_it_is(stock: Any, *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs)


class AppliedPatches:
    """Puts a patch set on a stage's network and takes it off, checking that it has kept no state."""

    def __init__(self, request: SendPatches, stage: Stage, tensors: Mapping[int, Tensor], device: torch.device) -> None:
        self._request, self._stage, self._tensors, self._device = request, stage, dict(tensors), device
        self._names = {id(module): name for name, module in stage.modules.items()}
        self._left: dict[tuple[str, str], Any] = {}
        self._compiled: dict[str, Any] = {}

    @functools.cached_property
    def patch_set(self) -> PatchSet:
        data = self._request.data.numpy().tobytes()
        patch_set = _pickles().load(data, self._stage.modules, self._tensors, self._device)
        packed = _pickles().Pickled(
            patch_set, self._names, id
        )  # the first pickling leaves notes on the classes it meets
        self._of_libraries = variables.of_libraries(packed.imported, packed.words)[0]
        self._assigned = {name for code in packed.code for name in origin.assigned(code)}
        self.code: set[types.CodeType] = {*packed.code, *Reach(packed.imported, words=packed.words).code}
        return patch_set

    def _state(self) -> tuple[Any, dict[int, Any]]:
        packed = _pickles().Pickled(self.patch_set, self._names, id)
        generator = torch.cuda.get_rng_state() if self._device.type == "cuda" else torch.get_rng_state()
        return (packed.data, packed.checksums(), generator.numpy().tobytes()), packed.seen

    def _put(self, undo: contextlib.ExitStack, module: Any, name: str, value: Any) -> None:
        if name in vars(module) or name in module._modules or name == "__class__":
            undo.callback(setattr, module, name, getattr(module, name))
        else:
            undo.callback(delattr, module, name)
        setattr(module, name, value)

    def _apply_outside(self, undo: contextlib.ExitStack) -> None:
        """Applies the patches that lie in classes and in modules' globals."""
        for owner, name, value in self.patch_set.variables:
            variable = Variable(vars(importlib.import_module(owner)) if isinstance(owner, str) else owner, name)
            undo.callback(variable.set, variable.value)
            variable.set(value)
            if origin.is_stock(variable.module) and "attention" in f"{owner} {name}":  # the exchange must call it too
                undo.enter_context(self._stage.watch.by_default(_as_it_is))

    def _apply(self, undo: contextlib.ExitStack, compiled: bool) -> None:
        stage, patch_set = self._stage, self.patch_set
        self._apply_outside(undo)
        for path, patch in (patch_set.added | patch_set.objects).items():
            parent, _, name = path.rpartition(".")
            if path not in patch_set.objects and hasattr(stage.modules[parent], name):
                continue
            if name in stage.modules[parent]._parameters or name in stage.modules[parent]._buffers:
                raise StateError("puts its own tensor in the place of one of the network's")
            self._put(undo, stage.modules[parent], name, patch)
        for path, register, hook, options in patch_set.hooks:
            undo.enter_context(getattr(stage.modules[path], register)(hook, **options))
        for path, kernel in patch_set.kernels.items():
            undo.enter_context(stage.watch.preferring(stage.modules[path], kernels.as_override(kernel)))
        owner = _pickles().Owner(stage.network)
        for injection in patch_set.injections:
            injection.eject(owner)  # it may have been in place when it was pickled
            injection.inject(owner)
            undo.callback(injection.eject, owner)
        for index in stage.own if compiled and patch_set.compiling else ():
            for name in stage.layers[index].modules:
                if name not in self._compiled:  # the exchange stays outside the graph, so the graph has breaks
                    settings: dict[str, Any] = (patch_set.compiling or {}) | {"fullgraph": False}
                    self._compiled[name] = torch.compile(stage.modules[name].forward, **settings)
                self._put(undo, stage.modules[name], "forward", self._compiled[name])

    def _attributes(self, module: Any) -> dict[str, Any]:
        """Returns a module's attributes that a patch may have set. ComfyUI keeps its own notes on those it casts."""
        names = self._assigned.intersection(vars(module)) if comfy_compat.can_cast(module) else vars(module)
        return {name: vars(module)[name] for name in names if name not in _BOUND}

    def _take_off_leftovers(self, before: dict[str, dict[str, Any]]) -> None:
        """Resets the attributes that a patch set. All are state, but a value of its own that is the same each time."""
        for path, earlier in before.items():
            module = self._stage.modules[path]
            for name, value in self._attributes(module).items():
                if name not in earlier or value is not earlier[name]:
                    self._harmless &= id(value) in self._own and self._left.setdefault((path, name), value) is value
                    del vars(module)[name]
                    vars(module).update({name: earlier[name]} if name in earlier else {})

    def _put_on(self, compiled: bool) -> None:
        try:
            self._apply(self._undo, compiled)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise StateError(f"cannot be set up on a worker ({error})") from error
        before = {path: self._attributes(module) for path, module in self._stage.modules.items()}
        self._undo.callback(self._take_off_leftovers, before)
        self._undo.callback(self._check_libraries, variables.Values(self._of_libraries))

    def _check_libraries(self, before: variables.Values) -> None:
        if before.changed(filling_counts=False):
            self._harmless = False
            before.restore()

    @contextlib.contextmanager
    def taken_off(self) -> Iterator[None]:
        """Takes the patches off for this block, which must be inside `applied`."""
        self._undo.close()
        yield
        self._put_on(compiled=False)

    @contextlib.contextmanager
    def applied(self, compiled: bool) -> Iterator[PatchSet]:
        self._harmless, self._own = True, dict[int, Any]()
        with contextlib.ExitStack() as self._undo:
            self._put_on(compiled)
            state, self._own = self._state()
            yield self.patch_set
            try:
                self._harmless &= self._state()[0] == state
            except (TypeError, ValueError):  # it now holds something that cannot be pickled
                self._harmless = False
        if not self._harmless:
            raise StateError(_STATE)
