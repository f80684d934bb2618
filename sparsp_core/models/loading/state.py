"""Reads a model on the host: its build config, the parts of its weights, their sizes and its digest."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import comfy.model_management as memory
import comfy.supported_models
import torch

from sparsp_core import comfy_compat
from sparsp_core.comfy_compat import can_cast
from sparsp_core.errors import InputError
from sparsp_core.models.adapter import Layer
from sparsp_core.models.loading import files, gguf
from sparsp_core.models.loading.shallow_copy import shallow, unpatched
from sparsp_core.storage.fingerprint import fingerprint

_ATTRIBUTES = ("manual_cast_dtype", "optimizations", "scaled_fp8", "quant_config")
_digests: "weakref.WeakKeyDictionary[Any, tuple[int, str]]" = weakref.WeakKeyDictionary()
_sizes: "weakref.WeakKeyDictionary[Any, dict[tuple[Layer, ...], list[int]]]" = weakref.WeakKeyDictionary()


def build_config(patcher: Any, socket: str) -> dict[str, Any]:
    """Returns the settings from which a worker builds the model."""
    config = patcher.model.model_config
    name, custom = type(config).__name__, config.custom_operations
    if getattr(comfy.supported_models, name, None) is not type(config) or (custom and not gguf.describe(custom)):
        what = getattr(custom, "__name__", type(custom).__name__) if custom else name
        raise InputError(f"{socket} comes from a loader with its own code ({what}). Use a stock or GGUF loader.")
    if vars(config).get("layer_quant_config"):
        raise InputError(f"{socket} has mixed-precision weights, which need a newer ComfyUI here. Update ComfyUI.")
    return {
        "config": name,
        "unet_config": config.unet_config,
        "attributes": {key: value for key, value in vars(config).items() if key in _ATTRIBUTES},
        "gguf": gguf.describe(custom),
        "force_cast": patcher.force_cast_weights,
    }


def own(module: Any) -> dict[str, Any]:
    """Returns a module's tensors without its children's."""
    if not module._parameters and not module._buffers:
        return {}  # its state would only be a setting, such as a file's preferred attention, which travels as a patch
    if any(gguf.is_quantised(parameter) for parameter in module._parameters.values()):
        return dict(itertools.chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)))
    alone = shallow(module)
    alone._modules = {}
    return alone.state_dict()


def built_dtype(module: Any, key: str, tensor: torch.Tensor) -> torch.dtype:
    """Returns the dtype that the network was built with for a tensor. Under dynamic VRAM, the host keeps the file's."""
    quantised = type(tensor) not in (torch.Tensor, torch.nn.Parameter) or comfy_compat.is_quantised(module)
    return (not quantised and getattr(module, f"{key}_comfy_model_dtype", None)) or tensor.dtype


def cast_as_built(module: Any) -> None:
    for tensors in (module._parameters, module._buffers):
        for key, tensor in tensors.items():
            if tensor is not None and (dtype := built_dtype(module, key, tensor)) != tensor.dtype:
                tensors[key] = tensor.to(dtype)


def portable(module: Any) -> dict[str, Any]:
    """Returns a module's own state as plain data. Quantisation settings become text, so no card is read for them."""
    state = own(module)
    if "comfy_quant" in state:
        state["comfy_quant"] = (state["comfy_quant"].numpy().tobytes().decode(), tuple(module.weight.shape))
    return state


def parts(network: Any, layers: Sequence[Layer]) -> list[dict[str, Any]]:
    """Groups the modules: each layer's, then others that need their weights in place, then any that can fetch them."""
    part_of = {name: index for index, layer in enumerate(layers) for name in layer.modules}
    found: list[dict[str, Any]] = [{} for _ in range(len(layers) + 2)]
    for name, module in network.named_modules():
        roots = (".".join(name.split(".")[:depth]) for depth in range(name.count(".") + 2))
        found[next((part_of[root] for root in roots if root in part_of), -1 if can_cast(module) else -2)][name] = module
    return found


def sizes(network: Any, layers: Sequence[Layer]) -> list[int]:
    """Returns the bytes in each layer, and last those outside the layers."""

    def size(module: Any) -> int:
        return sum(t.nbytes * built_dtype(module, k, t).itemsize // t.dtype.itemsize for k, t in own(module).items())

    if (key := tuple(layers)) not in _sizes.setdefault(network, {}):
        *inside, core, loose = (sum(map(size, part.values())) for part in parts(network, layers))
        _sizes[network][key] = [*inside, core + loose]
    return _sizes[network][key]


def digest(patcher: Any, version: int | None = None) -> str:
    """Returns a hash of a model's weights and LoRAs that holds across restarts. Weights are read once per change."""
    version = files.of_weights(patcher) if version is None else version
    if _digests.get(patcher.model, (None,))[0] != version:
        replica = unpatched(patcher)
        modules = getattr(replica, "diffusion_model", replica).named_modules()  # a ControlNet has no model around it
        tensors = [(name, {key: gguf.raw(t) for key, t in own(module).items()}) for name, module in modules]
        _digests[patcher.model] = version, fingerprint(tensors, check=memory.throw_exception_if_processing_interrupted)
    return fingerprint([_digests[patcher.model][1], patcher.patches, patcher.force_cast_weights])


def quick_hash(patcher: Any) -> str:
    """Returns a cheap substitute for `digest`, from a few values. A wrong match only misleads a plan."""
    tensors = [gguf.raw(t) for module in unpatched(patcher).diffusion_model.modules() for t in own(module).values()]
    samples = [tensor.flatten()[:16] for tensor in tensors[:: len(tensors) // 64 + 1] if tensor.is_contiguous()]
    return fingerprint([samples, len(patcher.patches), next(iter(patcher.patches.values()), None)])
