"""LoRAs and other patches on weights: which the host would apply, their form as plain data, and merging them."""

import importlib
from collections.abc import Mapping
from typing import Any

import comfy.float
import comfy.lora
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.utils
import torch

from sparsp_core import comfy_compat
from sparsp_core.comfy_compat import is_dynamic
from sparsp_core.models.loading import shallow_copy
from sparsp_core.out_of_memory import reraising_memory_errors
from sparsp_core.transport.values import is_plain

PREFIX = "diffusion_model."
_SMALL_BYTES = 16 << 10  # under dynamic VRAM, ComfyUI loads a module of at most this size in the classic way

Patches = list[tuple[Any, ...]]  # on one tensor, as a ModelPatcher keeps them


def full_name(module: str, key: str) -> str:
    return f"{PREFIX}{module}.{key}" if module else f"{PREFIX}{key}"


def applied(patcher: Any, replica: Any) -> dict[str, dict[str, Patches]]:
    """Returns the patches that the host would apply, by module and tensor.

    It skips what is not on its list for loading, such as a layer's own parameters.
    """
    if not patcher.patches:
        return {}
    lister = comfy.model_patcher.ModelPatcher(replica, patcher.load_device, patcher.offload_device)
    found = {}
    for *_, path, module, keys in lister._load_list():
        name = f"{path}.".removeprefix(PREFIX).rstrip(".")
        patches = {key: patcher.patches[f"{path}.{key}"] for key in keys if f"{path}.{key}" in patcher.patches}
        if patches and (comfy_compat.can_cast(module) or not is_dynamic(patcher)):
            found[name] = patches
    return found


def patched_shape(patches: Patches, weight: torch.Tensor, path: str) -> torch.Size:
    """Returns the weight's shape after these patches. A newer host is asked first, as it may know more kinds."""
    shape = weight.shape
    if (told := comfy_compat.patched_shape(patches, weight, path)) != shape:
        return told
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
    if not is_dynamic(patcher) or not comfy_compat.can_cast(module) or resizes(module, patches):
        return False
    return comfy.model_management.module_size(module) > _SMALL_BYTES or comfy_compat.has_writable_weights(patcher.model)


def with_patched_shapes(patcher: Any) -> Any:
    """Returns the network with its weights' patched shapes, since conditioning follows the first layer's width."""
    network = patcher.get_model_object("diffusion_model")
    tensors, changed = dict(network.named_parameters(prefix=PREFIX.rstrip("."))), {}
    for path in tensors.keys() & {*patcher.backup, *patcher.patches}:
        original = patcher.backup[path].weight if path in patcher.backup else tensors[path]  # clones share one module
        if (shape := patched_shape(patcher.patches.get(path, []), original, path)) != tensors[path].shape:
            changed[path] = shape
    network = shallow_copy.shallow(network, deep=True) if changed else network
    for path, shape in changed.items():
        empty = torch.empty(shape, dtype=tensors[path].dtype, device="meta")
        shallow_copy.put(network, path.removeprefix(PREFIX), torch.nn.Parameter(empty, requires_grad=False))
    return network


def describe(patches: Patches) -> list[Any] | None:
    """Returns the patches as plain data, or None if they hold code that only the host has."""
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


class Merger:
    """Merges LoRAs into `model`, which must be a shallow copy whose weights lie on `home`.

    The network computes in `dtype`. `kind` is the class of a loader's patcher that merges in its own way.
    """

    def __init__(
        self, model: Any, device: torch.device, home: torch.device, dtype: torch.dtype, kind: Any = None
    ) -> None:
        self._network, self._device, self._dtype = model.diffusion_model, device, dtype
        self._patcher = (kind or comfy.model_patcher.ModelPatcher)(model, device, home)

    @reraising_memory_errors()
    def merge(self, name: str, patches: Mapping[str, Patches], at_use: bool) -> None:
        for key, each in patches.items():
            if at_use and key in ("weight", "bias"):
                self._as_at_use(name, key, each)
            else:
                self._patcher.patches = {full_name(name, key): each}
                self._patcher.patch_weight_to_device(full_name(name, key), device_to=self._device)
                self._patcher.backup.clear()

    def _as_at_use(self, name: str, key: str, patches: Patches) -> None:
        """Merges as dynamic VRAM does: in the dtype of the module's input, with rounding seeded by its name."""
        module = self._network.get_submodule(name)
        original = getattr(module, key).to(self._device)
        # A network gives fp32 to the modules that it builds in fp32, unless they are so only because all of it is.
        ordinary = comfy_compat.is_quantised(module) or (
            isinstance(module, torch.nn.Linear) and self._network.dtype == torch.float32
        )
        dtype = torch.float32 if original.dtype == torch.float32 and not ordinary else self._dtype
        if isinstance(module, comfy.ops.fp8_ops.Linear) and module.weight.dtype == torch.float8_e4m3fn:
            dtype = comfy.model_management.lora_compute_dtype(self._device)
        quantised = hasattr(original, "requantize_from_float")
        wide = original.to(dtype).dequantize() if quantised else original.to(dtype, copy=True)
        wide = comfy.lora.calculate_weight(patches, wide, full_name(name, key), intermediate_dtype=wide.dtype)
        seed = comfy.utils.string_to_seed(PREFIX + name)
        if quantised:
            merged = original.requantize_from_float(wide, scale="recalculate", stochastic_rounding=seed)
        else:
            merged = comfy.float.stochastic_rounding(wide, original.dtype, seed=seed)
        setattr(module, key, torch.nn.Parameter(merged, requires_grad=False))
