"""An edition of a model's patches on a worker. It is in place only while a job or a trial runs."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsp_core.host.model import pickles, preferences, twins
from sparsp_core.host.model.parcel import Parcel
from sparsp_core.host.runner.requests import Carry
from sparsp_core.host.runner.stage import Stage
from sparsp_core.worker.out_of_memory import is_out_of_memory

_BOUND = ("_parameters", "_buffers")  # they change as weights come and go
_STATE = "keeps state inside the network from one call to the next"


class StateError(Exception):
    """Each worker would have a state of its own, and none the one that the patch has in ComfyUI's process."""


class Carried:
    def __init__(self, request: Carry, stage: Stage, tensors: Mapping[int, Tensor], device: torch.device) -> None:
        self._request, self._stage, self._tensors, self._device = request, stage, dict(tensors), device
        self._names = {id(module): name for name, module in stage.modules.items()}
        self._plain = {name: module for name, module in stage.modules.items() if not twins.can_cast(module)}
        self._left: dict[tuple[str, str], Any] = {}
        self._compiled: dict[str, Any] = {}

    @functools.cached_property
    def parcel(self) -> Parcel:
        data = self._request.data.numpy().tobytes()
        parcel = pickles.load(data, self._stage.modules, self._tensors, self._device)
        pickles.Pickled(parcel, self._names, id)  # the first pickling leaves notes on the classes that it meets
        return parcel

    def _state(self) -> tuple[Any, dict[int, Any]]:
        packed = pickles.Pickled(self.parcel, self._names, id)
        generator = torch.cuda.get_rng_state() if self._device.type == "cuda" else torch.get_rng_state()
        return (packed.data, packed.checksums(), generator.numpy().tobytes()), packed.seen

    def _put(self, undo: contextlib.ExitStack, module: Any, name: str, value: Any) -> None:
        if name in vars(module) or name in module._modules:
            undo.callback(setattr, module, name, getattr(module, name))
        else:
            undo.callback(delattr, module, name)
        setattr(module, name, value)

    def _apply(self, undo: contextlib.ExitStack, compiled: bool) -> None:
        stage, parcel = self._stage, self.parcel
        for path, settings in self._request.settings.items():
            for name, value in settings.items():
                if not hasattr(module := stage.modules[path], name) and not twins.can_cast(module):
                    self._put(undo, module, name, value)
        for path, patch in parcel.objects.items():
            parent, _, name = path.rpartition(".")
            if name in stage.modules[parent]._parameters or name in stage.modules[parent]._buffers:
                raise StateError("puts its own tensor in the place of one of the network's")
            self._put(undo, stage.modules[parent], name, patch)
        for path, kernel in parcel.kernels.items():
            undo.enter_context(stage.watch.preferring(stage.modules[path], preferences.as_override(kernel)))
        owner = pickles.Owner(stage.network)
        for injection in parcel.injections:
            injection.eject(owner)  # it may have been in place when it was pickled
            injection.inject(owner)
            undo.callback(injection.eject, owner)
        for index in stage.own if compiled and parcel.compiling else ():
            for name in stage.layers[index].modules:
                if name not in self._compiled:  # the exchange stays outside the graph, so the graph has breaks
                    settings = (parcel.compiling or {}) | {"fullgraph": False}
                    self._compiled[name] = torch.compile(stage.modules[name].forward, **settings)
                self._put(undo, stage.modules[name], "forward", self._compiled[name])

    def _tidy(self, before: dict[str, dict[str, Any]], own: Mapping[int, Any]) -> bool:
        """Take off the modules what the patches left there. That is no state if it is always the same of their own."""
        harmless = True
        for path, earlier in before.items():
            now = vars(self._plain[path])
            for name, value in list(now.items()):
                if name not in _BOUND and value is not earlier.get(name, now):
                    harmless &= id(value) in own and self._left.setdefault((path, name), value) is value
                    del now[name]
                    now.update({name: earlier[name]} if name in earlier else {})
        return harmless

    @contextlib.contextmanager
    def applied(self, compiled: bool) -> Iterator[Parcel]:
        with contextlib.ExitStack() as undo:
            try:
                self._apply(undo, compiled)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                raise StateError(f"cannot be set up on a worker ({error})") from error
            state, own = self._state()
            before = {path: dict(vars(module)) for path, module in self._plain.items()}
            try:
                yield self.parcel
            finally:
                harmless = self._tidy(before, own)
            try:
                harmless = harmless and self._state()[0] == state
            except (TypeError, ValueError):  # it now holds something that cannot be pickled
                harmless = False
            if not harmless:
                raise StateError(_STATE)
