"""LoRAs and other patches on weights: which of them the host would apply, and their form as plain data."""

import importlib
from collections.abc import Mapping
from typing import Any

import comfy.lora
import comfy.model_management
import comfy.model_patcher
import torch

from sparsp_core.host.model import twins
from sparsp_core.transport.values import is_plain

PREFIX = "diffusion_model."
_SMALL_BYTES = 16 << 10  # under dynamic VRAM, ComfyUI loads a module of at most this size in the classic way

Patches = list[tuple[Any, ...]]  # on one tensor, as a ModelPatcher keeps them


def full_name(module: str, key: str) -> str:
    return f"{PREFIX}{module}.{key}" if module else f"{PREFIX}{key}"


def is_dynamic(patcher: Any) -> bool:
    return hasattr(patcher, "is_dynamic") and bool(patcher.is_dynamic())


def applied(patcher: Any, twin: Any) -> dict[str, dict[str, Patches]]:
    """By module and tensor. The host skips what is not on its list for loading, such as a layer's own parameters."""
    if not patcher.patches:
        return {}
    lister = comfy.model_patcher.ModelPatcher(twin, patcher.load_device, patcher.offload_device)
    found = {}
    for *_, path, module, keys in lister._load_list():
        name = f"{path}.".removeprefix(PREFIX).rstrip(".")
        patches = {key: patcher.patches[f"{path}.{key}"] for key in keys if f"{path}.{key}" in patcher.patches}
        if patches and (twins.can_cast(module) or not is_dynamic(patcher)):
            found[name] = patches
    return found


def patched_shape(patches: Patches, weight: torch.Tensor, path: str) -> torch.Size:
    """The shape that these patches give the weight. A newer host is asked first, as it may have more kinds of patch."""
    shape = weight.shape
    if hasattr(comfy.lora, "calculate_shape") and (told := comfy.lora.calculate_shape(patches, weight, path)) != shape:
        return torch.Size(told)
    for _, change, _, offset, _ in patches:
        if offset is None and getattr(change, "name", None) == "lora" and change.weights[5] is not None:
            shape = torch.Size(change.weights[5])
        elif offset is None and isinstance(change, tuple) and len(change) == 2 and change[0] in ("diff", "set"):
            kind, (tensor, *options) = change
            shape = tensor.shape if kind == "set" or (options and options[0]["pad_weight"]) else shape
    return shape


def resizes(module: Any, patches: Mapping[str, Patches]) -> bool:
    weights = {key: getattr(module, key) for key in patches}
    return any(patched_shape(patches[key], weight, key) != weight.shape for key, weight in weights.items())


def patched_at_use(patcher: Any, module: Any, patches: Mapping[str, Patches]) -> bool:
    """Whether dynamic VRAM would cast and patch this module on its way to the card, which rounds differently."""
    if not is_dynamic(patcher) or not twins.can_cast(module) or resizes(module, patches):
        return False
    return comfy.model_management.module_size(module) > _SMALL_BYTES or getattr(patcher.model, "comfy_writable", False)


def with_patched_shapes(patcher: Any) -> Any:
    """The network, for its shapes: a model's conditioning follows the width of its first layer."""
    network = patcher.get_model_object("diffusion_model")
    tensors, changed = dict(network.named_parameters(prefix=PREFIX.rstrip("."))), {}
    for path in tensors.keys() & {*patcher.backup, *patcher.patches}:
        original = patcher.backup[path].weight if path in patcher.backup else tensors[path]  # clones share one module
        if (shape := patched_shape(patcher.patches.get(path, []), original, path)) != tensors[path].shape:
            changed[path] = shape
    network = twins.shallow(network, deep=True) if changed else network
    for path, shape in changed.items():
        empty = torch.empty(shape, dtype=tensors[path].dtype, device="meta")
        twins.put(network, path.removeprefix(PREFIX), torch.nn.Parameter(empty, requires_grad=False))
    return network


def describe(patches: Patches) -> list[Any] | None:
    """As plain data, or None if they hold code that only the host has."""
    described = []
    for strength, change, base_strength, offset, function in patches:
        kind = type(change)
        adapter = (kind.__module__, kind.__name__) if kind.__module__.startswith("comfy.weight_adapter") else None
        described.append((strength, adapter, change.weights if adapter else change, base_strength, offset, function))
    return described if is_plain(described) else None


def rebuild(described: list[Any]) -> Patches:
    def change(adapter: tuple[str, str] | None, content: Any) -> Any:
        return getattr(importlib.import_module(adapter[0]), adapter[1])(set(), content) if adapter else content

    return [(strength, change(adapter, content), *rest) for strength, adapter, content, *rest in described]
