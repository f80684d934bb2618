"""Copies of modules that share their tensors.

Clones of a MODEL share one module, which may hold another clone's LoRAs at this moment. So all work is done on
a shallow copy of the module, with the originals put back.
"""

import copy
from typing import Any

import comfy.utils
import torch

from sparsp_core import comfy_compat


def shallow(module: Any, deep: bool = False) -> Any:
    """Returns a copy whose attributes can be set without touching the original; with `deep`, its children's too."""
    replica = copy.copy(module)
    replica._parameters, replica._buffers = dict(module._parameters), dict(module._buffers)
    replica._modules = {name: shallow(m, True) if deep and m is not None else m for name, m in module._modules.items()}
    return replica


def put(root: Any, path: str, value: Any) -> None:
    parent, _, name = path.rpartition(".")
    setattr(root.get_submodule(parent), name, value)


def unpatched(patcher: Any) -> Any:
    replica = shallow(patcher.model, deep=True)
    for path, original in patcher.object_patches_backup.items():
        put(replica, path, shallow(original, True) if isinstance(original, torch.nn.Module) else original)
    for path, backup in patcher.backup.items():
        comfy.utils.set_attr_param(replica, path, backup.weight)
    for path, buffer in comfy_compat.backed_up_buffers(patcher).items():
        put(replica, path, buffer)
    return replica
