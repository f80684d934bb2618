"""Every patch on a MODEL or its conditioning is either honoured or refused here, by name."""

import types
from collections.abc import Iterator, Mapping
from typing import Any

from sparsp_core.errors import InputError
from sparsp_core.transport.values import is_plain

KEY = "sparsp"
_OBJECTS = ("model_sampling", "manual_cast_dtype", "latent_format")
GUIDANCE = ("sampler_cfg_function", "sampler_pre_cfg_function", "sampler_post_cfg_function")
_BLOCK_OPTIONS = (*GUIDANCE, "transformer_options", "disable_cfg1_optimization", "denoise_mask_function")
_HARMLESS_CALLBACKS = ("on_clone", "on_detach_after", "on_cleanup")
_RUN_CALLBACKS = ("on_pre_run", "on_prepare_state")
_HOST_SIDE = ("wrappers", "callbacks", "uuids", "context_window", "prefetch_dynamic_vbars")
_REMOVE = "Remove the node that adds it, or use a stock sampler without SparSP."
_USE_MODEL_NODE = "Remove the node that adds it, or use SparSP Model with a stock sampler."


def _name(thing: Any) -> str:
    thing = getattr(thing, "func", thing)
    return str(getattr(thing, "__qualname__", type(thing).__name__)).split(".<locals>")[0]


def _leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, Mapping | list | tuple):
        for item in nested.values() if isinstance(nested, Mapping) else nested:
            yield from _leaves(item)
    else:
        yield nested


def _refuse(socket: str, what: str, source: Any, fix: str = _REMOVE) -> None:
    if names := sorted({_name(leaf) for leaf in _leaves(source)}):
        raise InputError(f"{socket} has {what} ({', '.join(names)}), which SparSP cannot apply. {fix}")


def network_options(options: Mapping[str, Any], socket: str = "model") -> dict[str, Any]:
    """The transformer options that go to the workers."""
    _refuse(socket, "a diffusion_model wrapper", options.get("wrappers", {}).get("diffusion_model", {}))
    kept = {key: value for key, value in options.items() if key not in _HOST_SIDE}
    for key, value in kept.items():
        if not is_plain(value):
            _refuse(socket, f"the transformer option {key}", [leaf for leaf in _leaves(value) if not is_plain(leaf)])
    return kept


def _cfg_functions(patcher: Any) -> Iterator[tuple[Any, types.CodeType]]:
    for function in _leaves([patcher.model_options.get(key, []) for key in GUIDANCE]):
        if code := getattr(function, "__code__", None):
            yield function, code


def _prefers_attention(object_patch: Any) -> bool:
    """On newer hosts, a LoRA file can name the attention kernel that it likes."""
    return type(object_patch).__name__ == "ComfyAttention"


def notes(patcher: Any, socket: str) -> list[str]:
    if not any(map(_prefers_attention, patcher.object_patches.values())):
        return []
    return [f"{socket} has a preferred attention kernel. Workers use the one that ComfyUI was started with."]


def check_model(patcher: Any, socket: str = "model") -> None:
    """Refuse what would have to run inside the network, or on its weights while it runs."""
    network_options(patcher.model_options.get("transformer_options", {}), socket)
    for path, value in patcher.object_patches.items():
        if path not in _OBJECTS and not _prefers_attention(value):
            _refuse(socket, f"an object patch on {path}", [type(value)])
    _refuse(socket, "a diffusion_model wrapper", patcher.wrappers.get("diffusion_model", {}))
    # It would put the host's own network in the place of the pool's.
    _refuse(socket, "torch.compile", patcher.wrappers.get("apply_model", {}).get("torch.compile", []))
    _refuse(socket, "weight wrappers", patcher.weight_wrapper_patches)
    for what, keys in (("injections", patcher.injections), ("additional models", patcher.additional_models)):
        if keys:
            raise InputError(f"{socket} has {what} ({', '.join(keys)}), which SparSP cannot apply. {_REMOVE}")
    _refuse(socket, "hooks", patcher.forced_hooks.hooks if patcher.forced_hooks else [])
    for kind, callbacks in patcher.callbacks.items():
        if kind not in (*_HARMLESS_CALLBACKS, *_RUN_CALLBACKS):
            _refuse(socket, f"an {kind} callback", callbacks)
    for function, code in _cfg_functions(patcher):
        if "set_model_options_patch_replace" in code.co_names:
            _refuse(socket, "guidance that changes the model's layers", function)


def check_for_queue(patcher: Any, socket: str) -> None:
    """Also refuse what needs a stock sampler's own way of calling the model."""
    for key, value in patcher.model_options.items():
        if key not in _BLOCK_OPTIONS:
            _refuse(socket, f"the option {key}", value, _USE_MODEL_NODE)
    in_options = patcher.model_options.get("transformer_options", {})
    for what, found in (("wrapper", patcher.wrappers), ("callback", patcher.callbacks)):
        for kind, by_key in [*found.items(), *in_options.get(f"{what}s", {}).items()]:
            if kind not in _HARMLESS_CALLBACKS:
                _refuse(socket, f"a {kind} {what}", {k: v for k, v in by_key.items() if k != KEY}, _USE_MODEL_NODE)
    for function, code in _cfg_functions(patcher):
        if "calc_cond_batch" in code.co_names:
            _refuse(socket, "guidance that calls the model itself", function, _USE_MODEL_NODE)


def refuse_shared_state(patcher: Any, socket: str) -> None:
    functions = [patcher.model_options.get(key, []) for key in GUIDANCE]
    what = "guidance that remembers earlier steps in a place that all blocks would share"
    _refuse(socket, what, functions, "Remove the node that adds it, or make the clip one block.")


def check_conditioning(entries: Any, socket: str) -> None:
    for values in entries:
        for key in ("control", "gligen", "hooks"):
            if values.get(key) is not None:
                _refuse(socket, key, [type(values[key])])
