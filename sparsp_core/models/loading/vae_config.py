"""A VAE's decoder as plain data, from which a worker makes the same modules of the host's classes.

ComfyUI's loader is of no use there: it needs the file's metadata, which a loaded VAE no longer has.
"""

import copy
import importlib
import re
import types
from collections.abc import Iterator
from typing import Any

import comfy.ops
import comfy.sd
import torch

from sparsp_core import comfy_compat
from sparsp_core.models.loading import state
from sparsp_core.models.mismatch import UnfitVaeError
from sparsp_core.transport import values

VaeConfig = dict[str, Any]

_OF_TORCH = vars(torch.nn.Module()).keys() - {"training"}
# What ComfyUI's patcher notes on a module while it loads it.
_OF_PATCHER = re.compile(
    r".*comfy.*|.*_function|.*lowvram.*|_v(_.*)?|_?pin.*|seed_key|device|(model|current|dynamic)_.*"
)


def _name(thing: Any) -> str:
    if not thing.__module__.startswith(("comfy.", "torch.nn.")) or "<" in thing.__qualname__:
        raise UnfitVaeError(f"was changed by another node ({thing.__name__})")
    return f"{thing.__module__}:{thing.__qualname__}"


def _find(name: str) -> Any:
    module, qualified = name.split(":")
    found = importlib.import_module(module)
    for part in qualified.split("."):
        found = getattr(found, part)
    return found


def _is_setting(value: Any) -> bool:
    tensors: list[torch.Tensor] = []
    try:
        values.pack(value, tensors)
    except TypeError:
        return False
    return not tensors


def _is_quantised(module: Any) -> bool:
    return type(module).__module__ == "comfy.ops" and comfy_compat.is_quantised(module)


def _children(module: Any, path: str) -> Iterator[tuple[str, Any]]:
    return ((name, child) for name, child in module._modules.items() if child is not None and path + name != "encoder")


def _describe(module: Any, path: str) -> VaeConfig:
    changed = [key for key in vars(module) if callable(getattr(type(module), key, None))]
    if changed or module._forward_hooks or module._forward_pre_hooks:
        raise UnfitVaeError(f"was changed by another node (at {path.rstrip('.') or 'its top'})")
    if _is_quantised(module):
        return {"path": path, "quantised": (module.in_features, module.out_features, module.bias is not None)}
    own = {key: value for key, value in vars(module).items() if key not in _OF_TORCH and not _OF_PATCHER.fullmatch(key)}
    return {
        "path": path,
        "class": _name(type(module)),
        "settings": {key: value for key, value in own.items() if _is_setting(value)},
        "functions": {key: _name(value) for key, value in own.items() if isinstance(value, types.FunctionType)},
        "parameters": list(module._parameters),
        "buffers": list(module._buffers),
        "children": {name: _describe(child, f"{path}{name}.") for name, child in _children(module, path)},
    }


def describe(vae: Any) -> VaeConfig:
    """Returns a VAE's build config. Raises UnfitVaeError if the workers would not do all that `vae.decode` does."""
    own_code = getattr(vae.decode, "__func__", None) is not comfy.sd.VAE.decode
    if own_code or getattr(vae.process_output, "__module__", None) != "comfy.sd":
        raise UnfitVaeError("decodes with another node's code")
    if vae.patcher.patches or vae.patcher.object_patches:
        raise UnfitVaeError("has patches")
    return _describe(vae.first_stage_model, "")


def states(module: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each module's path and its own tensors."""
    tensors = {key: value for key, value in (module._parameters | module._buffers).items() if value is not None}
    yield path, state.portable(module) if _is_quantised(module) else {k: t.data for k, t in tensors.items()}
    for name, child in _children(module, path):
        yield from states(child, f"{path}{name}.")


def build(build_config: VaeConfig, dtype: torch.dtype, paths: dict[Any, str]) -> Any:
    """Builds the modules without their tensors, and adds each one's path to `paths`."""
    if "quantised" in build_config:
        module = comfy.ops.mixed_precision_ops({}, dtype).Linear(*build_config["quantised"])
    else:
        module = object.__new__(_find(build_config["class"]))
        torch.nn.Module.__init__(module)
        vars(module).update(copy.deepcopy(build_config["settings"]))
        vars(module).update({key: _find(name) for key, name in build_config["functions"].items()})
        module._parameters, module._buffers = (dict.fromkeys(build_config[kind]) for kind in ("parameters", "buffers"))
        module._modules = {name: build(child, dtype, paths) for name, child in build_config["children"].items()}
    paths[module] = build_config["path"]
    return module
