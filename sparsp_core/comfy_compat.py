"""What the pack relies on in ComfyUI, and the differences between its versions."""

import functools
import importlib
import inspect
import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
from comfy_execution.utils import get_executing_context
from torch import Tensor

TESTED, VERSIONS = "0.3.75 and 0.33", ("0.3.75", "0.33.0")

_NAMES = {
    "comfy.model_management": (
        "LoadedModel.model_unload",
        "current_loaded_models",
        "free_memory",
        "extra_reserved_memory",
    ),
    "comfy.model_patcher": (
        "ModelPatcher.add_wrapper_with_key",
        "ModelPatcher.partially_load",
        "ModelPatcher.patch_weight_to_device",
        "create_model_options_clone",
    ),
    "comfy.patcher_extension": ("WrappersMP.OUTER_SAMPLE", "WrappersMP.PREPARE_SAMPLING"),
    "comfy.sampler_helpers": ("convert_cond",),
    "comfy.samplers": ("CFGGuider", "calc_cond_batch", "process_conds", "sampler_object"),
    "comfy.utils": ("reshape_mask", "set_attr_param"),
    "comfy_execution.utils": ("get_executing_context",),
}
# Hooks that are only a key in a dict. A host without them would ignore them silently.
_HOOKS = {
    "comfy.ldm.modules.attention": "optimized_attention_override",
    "comfy.samplers": "sampler_calc_cond_batch_function",
}


def _missing() -> list[str]:
    missing = []
    for module, names in _NAMES.items():
        for name in names:
            try:
                operator.attrgetter(name)(importlib.import_module(module))
            except (ImportError, AttributeError):
                missing.append(f"{module}.{name}")
    if missing:
        return missing
    return [hook for module, hook in _HOOKS.items() if hook not in inspect.getsource(importlib.import_module(module))]


def lacking(what: str) -> str:
    return (
        f"SparSP cannot run on this ComfyUI, which lacks {what}. It is tested on {TESTED}. Update both ComfyUI and "
        "SparSP."
    )


@functools.cache
def incompatibility() -> str | None:
    missing = _missing()
    return lacking(", ".join(missing)) if missing else None


def require() -> None:
    if text := incompatibility():
        raise RuntimeError(text)


def running_server() -> Any:
    """Returns ComfyUI's server, or None in a script."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def current_node() -> str:
    context = get_executing_context()
    return str(context.node_id) if context else ""


def can_cast(module: Any) -> bool:
    """Whether a module can bring its weights to its input's device and dtype at each use."""
    return hasattr(module, "comfy_cast_weights")


def is_dynamic(patcher: Any) -> bool:
    return hasattr(patcher, "is_dynamic") and bool(patcher.is_dynamic())


def place_in_file(tensor: Tensor) -> Any:
    """Returns a tensor's place in its weights file, or None. Under dynamic VRAM, ComfyUI notes it on the storage."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.is_contiguous()
    place = getattr(tensor.untyped_storage(), "_comfy_tensor_file_slice", None) if plain else None
    usable = place and 0 < place.size == tensor.nbytes and place.offset % tensor.dtype.itemsize == 0
    return place if usable else None


def nested(parts: Sequence[Tensor]) -> Any:
    return parts[0] if len(parts) == 1 else importlib.import_module("comfy.nested_tensor").NestedTensor(parts)


def version() -> str:
    return importlib.import_module("comfyui_version").__version__


def _of_memory(name: str, otherwise: Any) -> Any:
    return getattr(importlib.import_module("comfy.model_management"), name, otherwise)


def pinned_bytes() -> tuple[float, float]:
    """Returns the most RAM that ComfyUI would pin, and what it has pinned."""
    return _of_memory("MAX_PINNED_MEMORY", 0), _of_memory("TOTAL_PINNED_MEMORY", 0)


def set_cudnn_benchmark() -> None:
    """Applies ComfyUI's cuDNN benchmark flag, which 0.3.75 does on import and later versions only in their server."""
    _of_memory("set_cudnn_benchmark", lambda: None)()


def drop_cast_buffers() -> None:
    """Frees the buffers on the card through which later ComfyUI versions cast weights that are in RAM."""
    _of_memory("reset_cast_buffers", lambda: None)()


def lora_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype in which LoRAs are merged on this device, or None where it does not depend on the device."""
    return _of_memory("lora_compute_dtype", lambda _: None)(device)


def patched_shape(patches: Any, weight: Tensor, path: str) -> torch.Size:
    """The shape that ComfyUI expects LoRAs to give a weight. 0.3.75 cannot tell, and gives the weight's own."""
    calculate = getattr(importlib.import_module("comfy.lora"), "calculate_shape", None)
    return torch.Size(calculate(patches, weight, path)) if calculate else weight.shape


def is_quantised(module: Any) -> bool:
    """Whether a module is one of ComfyUI's mixed-precision ones, which make their weights when they load them."""
    return hasattr(module, "factory_kwargs")


def has_writable_weights(model: Any) -> bool:
    return bool(getattr(model, "comfy_writable", False))


def loaded_from(patcher: Any) -> Any:
    """Returns the function and the arguments that a MODEL was loaded with. Only later ComfyUI versions keep them."""
    return getattr(patcher, "cached_patcher_init", None)


def backed_up_buffers(patcher: Any) -> dict[str, Tensor]:
    """The originals of the buffers that ComfyUI has replaced. Versions after 0.33 keep each one's module with it."""
    backups = getattr(patcher, "backup_buffers", {})
    return {path: backup[1] if isinstance(backup, tuple) else backup for path, backup in backups.items()}


def decoded_as(vae: Any, shape: torch.Size) -> tuple[int, torch.dtype]:
    """The number and the dtype of the frames that VAE Decode makes of latents of this shape."""
    known = getattr(vae.first_stage_model, "decode_output_shape", None)
    frames = known(shape)[2] if known else vae.upscale_ratio[0](shape[2])
    return frames, getattr(vae, "vae_output_dtype", lambda: torch.float32)()
