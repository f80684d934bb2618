"""Supports weights that ComfyUI-GGUF loaded. They stay quantised, and that pack applies LoRAs to them at each use."""

import importlib
import sys
import types
from pathlib import Path
from typing import Any

import comfy.ops
import torch

from sparsp_core.errors import InputError
from sparsp_core.models.loading import loras

_PACKAGE = "sparsp_gguf_pack"


def describe(operations: Any) -> dict[str, Any] | None:
    """Returns the arguments for a worker's `Pack`, or None if these are not ComfyUI-GGUF's operations."""
    if type(operations).__name__ != "GGMLOps":
        return None
    source = sys.modules[type(operations).__module__].__file__
    linear = operations.Linear
    return {"folder": str(Path(str(source)).parent), "dequant": linear.dequant_dtype, "patch": linear.patch_dtype}


def is_quantised(tensor: Any) -> bool:
    return getattr(getattr(tensor, "tensor_type", None), "name", "F32") not in ("F32", "F16")


def raw(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.data.as_subclass(torch.Tensor)


def export(tensor: Any, key: str, patches: list[Any]) -> Any:
    if not is_quantised(tensor):
        return raw(tensor)
    if (plain := loras.describe(patches)) is None:
        raise InputError(f"model has a patch on {key} that cannot go with GGUF weights. Use a safetensors model.")
    return {"data": raw(tensor), "type": int(tensor.tensor_type), "shape": tensor.shape, "key": key, "patches": plain}


def _on_this_machine(folder: str) -> str:
    """Returns ComfyUI-GGUF's folder. A worker on another machine takes the one that its own ComfyUI has."""
    own = (ops.parent for ops in Path(comfy.ops.__file__).parents[1].glob("custom_nodes/*[gG][gG][uU][fF]*/dequant.py"))
    if found := next((each for each in (Path(folder), *sorted(own)) if (each / "ops.py").exists()), None):
        return str(found)
    raise FileNotFoundError("a GGUF model needs ComfyUI-GGUF in this machine's custom_nodes too")


class Pack:
    """ComfyUI-GGUF's operations, imported in a worker without its nodes."""

    def __init__(self, folder: str, dequant: Any, patch: Any) -> None:
        sys.modules.setdefault(_PACKAGE, types.ModuleType(_PACKAGE)).__path__ = [_on_this_machine(folder)]
        self._ops = importlib.import_module(f"{_PACKAGE}.ops")
        self._dequant, self._patch = dequant, patch

    def operations(self) -> Any:
        return self._ops.GGMLOps()

    def _tensor(self, sent: Any) -> Any:
        if isinstance(sent, torch.Tensor):
            return sent
        patches = loras.rebuild(sent["patches"])
        kind = self._ops.gguf.GGMLQuantizationType(sent["type"])
        attached = [(patches, sent["key"])] if patches else []
        return self._ops.GGMLTensor(sent["data"], tensor_type=kind, tensor_shape=sent["shape"], patches=attached)

    def load(self, module: Any, state: dict[str, Any]) -> None:
        if isinstance(module, torch.nn.Linear):
            module.dequant_dtype, module.patch_dtype = self._dequant, self._patch
        for name, sent in state.items():
            tensor = self._tensor(sent)
            setattr(
                module, name, tensor if name in module._buffers else torch.nn.Parameter(tensor, requires_grad=False)
            )
