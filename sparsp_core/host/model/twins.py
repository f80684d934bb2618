"""Copies of modules that share their tensors.

Clones of a MODEL share one module, which may hold another clone's LoRAs at this moment. So all work is done on
a twin of the module, with the originals put back.
"""

import copy
from typing import Any

import comfy.utils
import torch


def can_cast(module: Any) -> bool:
    """Whether it can bring its weights to its input's device and dtype at each use."""
    return hasattr(module, "comfy_cast_weights")


def shallow(module: Any, deep: bool = False) -> Any:
    """A module whose attributes can be replaced without touching the original's; with `deep`, its children's too."""
    twin = copy.copy(module)
    twin._parameters, twin._buffers = dict(module._parameters), dict(module._buffers)
    twin._modules = {name: shallow(m, True) if deep and m is not None else m for name, m in module._modules.items()}
    return twin


def put(root: Any, path: str, value: Any) -> None:
    parent, _, name = path.rpartition(".")
    setattr(root.get_submodule(parent), name, value)


def unpatched(patcher: Any) -> Any:
    twin = shallow(patcher.model, deep=True)
    for path, original in patcher.object_patches_backup.items():
        put(twin, path, shallow(original, True) if isinstance(original, torch.nn.Module) else original)
    for path, backup in patcher.backup.items():
        comfy.utils.set_attr_param(twin, path, backup.weight)
    for path, buffer in getattr(patcher, "backup_buffers", {}).items():
        put(twin, path, buffer[1] if isinstance(buffer, tuple) else buffer)  # newer hosts keep its module with it
    return twin
