"""The parts of ComfyUI that the pack relies on. A host that lacks one is told so, by name."""

import functools
import importlib
import inspect
import operator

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
def complaint() -> str | None:
    missing = _missing()
    return lacking(", ".join(missing)) if missing else None


def require() -> None:
    if text := complaint():
        raise RuntimeError(text)
