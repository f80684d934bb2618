"""Takes a guider apart into its model, prompts and scale."""

from typing import Any

import comfy.model_patcher
import comfy.samplers

from sparsp_core.blocks.timeline import Conditioning
from sparsp_core.errors import InputError

_HELD = ("model_patcher", "model_options", "original_conds", "conds", "inner_model", "loaded_models")
_CFG_ONLY = ("sample", "outer_sample", "inner_sample", "predict_noise", "outer_predict_noise", "__call__")


def own_state(guider: Any) -> dict[str, Any]:
    """A guider's attributes beside its model and prompts, such as its scales."""
    return {name: value for name, value in vars(guider).items() if name not in _HELD}


def _conditioning(entries: list[dict[str, Any]]) -> Conditioning:
    """Undoes ComfyUI's `convert_cond`."""

    def values(entry: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in entry.items() if k not in ("cross_attn", "uuid") and (k != "model_conds" or v)}

    return [[entry.get("cross_attn"), values(entry)] for entry in entries]


def _is_cfg(guider: Any) -> bool:
    """Whether a guider is CFG, or no guidance, with the prompts under their usual names."""
    stock = comfy.samplers.CFGGuider
    alike = all(getattr(getattr(guider, name), "__func__", None) is getattr(stock, name) for name in _CFG_ONLY)
    return alike and "positive" in guider.original_conds and guider.original_conds.keys() <= {"positive", "negative"}


def model_of(guider: Any) -> Any:
    if guider.model_options is guider.model_patcher.model_options:
        return guider.model_patcher
    patcher = guider.model_patcher.clone()
    patcher.model_options = comfy.model_patcher.create_model_options_clone(guider.model_options)
    return patcher


def inputs_of(guider: Any, low_noise_cfg: float) -> dict[str, Any]:
    """Returns the keywords of `make_request` that a guider stands for."""
    name = type(guider).__name__
    if not isinstance(guider, comfy.samplers.CFGGuider) or not guider.original_conds:
        raise InputError(f"guider is a {name}, which has no prompts that could be cut into windows.")
    if any(isinstance(value, comfy.model_patcher.ModelPatcher) for value in own_state(guider).values()):
        raise InputError(f"guider is a {name}, which runs a second model that windows cannot take.")
    prompts = {key: _conditioning(entries) for key, entries in guider.original_conds.items()}
    if any(text is None for prompt in prompts.values() for text, _ in prompt):
        raise InputError(f"guider is a {name} with a prompt that has no text, which windows cannot take.")
    first = "positive" if "positive" in prompts else next(iter(prompts))
    names = (first, "negative", *(key for key in prompts if key not in (first, "negative")))
    positive, negative, *further = (prompts.get(key, []) for key in names)
    plain = _is_cfg(guider)
    if not plain and low_noise_cfg >= 0:
        raise InputError(f"low_noise_cfg is set, but a {name} has its own scales. Set it to -1.")
    given = {"model": model_of(guider), "positive": positive, "negative": negative, "cfg": guider.cfg if plain else 1}
    return given | {"guider": None if plain else guider, "further_prompts": further, "prompt_names": names}
