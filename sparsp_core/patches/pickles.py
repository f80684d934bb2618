"""Patches as bytes. A pack's code goes by value, since a worker cannot import it, and the network's modules by name.

Pickles go only from ComfyUI's process to its own workers. Import this only when there is a patch to carry.
"""

import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import comfy.model_base
import comfy.model_patcher
import torch
from torch import Tensor

from sparsp_core.patches import origin
from sparsp_core.weights.checksum import checksums


class Pickled(cloudpickle.Pickler):
    """A thing pickled into `data`, without its tensors and the network's modules.

    `names` gives those modules by id, and `number` numbers the tensors. `seen` holds everything that the thing is made
    of, by id, and `imported` the code that a worker imports by name.
    """

    def __init__(self, thing: Any, names: Mapping[int, str], number: Callable[[Tensor], int]) -> None:
        stream = io.BytesIO()
        super().__init__(stream)
        self._names, self._number = names, number
        self._cells: dict[int, Any] = {}
        self._registered: list[types.ModuleType] = []
        self.seen: dict[int, Any] = {}
        self.imported: list[Any] = []
        self.tensors: dict[int, Tensor] = {}
        try:
            self.dump(thing)
        finally:
            for module in self._registered:
                cloudpickle.unregister_pickle_by_value(module)
        self.data = stream.getvalue()

    def checksums(self) -> dict[int, int]:
        return dict(zip(self.tensors, checksums(list(self.tensors.values())), strict=True))

    @property
    def code(self) -> list[types.CodeType]:
        return [each for each in self.seen.values() if isinstance(each, types.CodeType)]

    @property
    def words(self) -> set[str]:
        return {word for code in self.code for word in origin.words(code)}

    def persistent_id(self, thing: Any) -> Any:
        self.seen[id(thing)] = thing
        if isinstance(thing, torch.nn.Module) and id(thing) in self._names:
            return "module", self._names[id(thing)]
        if isinstance(thing, Tensor):
            if id(thing) in self._names or type(thing) not in (Tensor, torch.nn.Parameter):
                raise TypeError("it holds on to weights of a model")
            self.tensors[number := self._number(thing)] = thing
            return "tensor", number
        if isinstance(thing, torch.device) and thing.type != "cpu":
            return "device", None
        if isinstance(thing, comfy.model_patcher.ModelPatcher | comfy.model_base.BaseModel | Owner):
            return "owner", None
        return None

    def reducer_override(self, thing: Any) -> Any:
        function = isinstance(thing, types.FunctionType)
        module: Any = sys.modules.get(thing.__module__) if function or isinstance(thing, type) else thing
        if isinstance(module, types.ModuleType) and origin.is_by_value(vars(module)):
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self._registered.append(module)
        elif module is thing and isinstance(thing, types.ModuleType) and sys.modules.get(thing.__name__) is thing:
            self.imported.append(thing)
            return importlib.import_module, (thing.__name__,)  # cloudpickle fails on torch's subclasses of a module
        if function and thing.__globals__.get("__name__") == "torch._dynamo.eval_frame":
            again = torch.compiler.disable if getattr(thing, "_torchdynamo_disable", False) else torch.compile
            return again, (thing.__wrapped__,)
        if type(thing).__name__ == "JITFunction":  # a Triton kernel is compiled anew from its file
            return sys.modules["triton"].jit, (thing.fn,)
        reduced = super().reducer_override(thing)
        if reduced is NotImplemented and (function or isinstance(thing, type)):
            self.imported.append(thing)
        if not function or reduced is NotImplemented:
            return reduced
        make, (code, names, *arguments, fresh), *rest = reduced
        if module is not None and origin.is_by_value(vars(module)):
            names.pop("__name__", None)  # or torch.compile would try to import the pack
        # Left alone, cloudpickle gives each function its own copy of a variable that two of them share.
        pairs = zip(thing.__closure__ or (), fresh or (), strict=True)
        cells = tuple(self._cells.setdefault(id(cell), new) for cell, new in pairs)
        return make, (code, names, *arguments, cells or None), *rest


class Owner:
    """A worker's proxy for a MODEL and its model object. It leads to the network, and has nothing else."""

    def __init__(self, network: Any) -> None:
        self.model, self.diffusion_model = self, network

    def __getattr__(self, name: str) -> Any:
        # Not an AttributeError, which a patch might take for an answer.
        kind = AttributeError if name.startswith("__") else RuntimeError
        raise kind(f"it uses the MODEL's {name}, which only ComfyUI's own process has")


def load(data: bytes, modules: Mapping[str, Any], tensors: Mapping[int, Tensor], device: torch.device) -> Any:
    known: dict[str, Any] = {"module": modules, "tensor": tensors, "device": {None: device}}
    known["owner"] = {None: Owner(modules[""])}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Any:
            return known[name[0]][name[1]]

    return Unpickler(io.BytesIO(data)).load()
