"""What SparSP Model does with a model that the pool cannot run: it leaves it to ComfyUI, on ComfyUI's card."""

from typing import Any

import comfy.model_management as memory
import comfy.sampler_helpers
import torch

from sparsp_core.errors import InputError
from sparsp_core.host.mismatch import UnfitError
from sparsp_core.host.model.model import Model


def note(error: Exception) -> str:
    begin = "This ran on one card, as it would without SparSP."
    if isinstance(error, UnfitError):
        return f"{begin} {error.reason}. {error.fix}".strip()
    return f"{begin} {error}" if isinstance(error, InputError) else f"{begin} With its patches: {error}"


class OnHost:
    """The real network, which takes over in the middle of a sampling. The calls so far have left no state behind."""

    def __init__(self, model: Model, shape: torch.Size, conds: dict[str, Any]) -> None:
        self._model, self._shape, self._conds = model, shape, conds
        self._loaded = False

    def call(self, hooks: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        patcher = self._model.patcher
        if not self._loaded or not any(loaded is patcher for loaded in memory.loaded_models(only_currently_used=True)):
            needed, least = comfy.sampler_helpers.estimate_memory(patcher, self._shape, self._conds)
            memory.load_models_gpu([patcher], memory_required=needed, minimum_memory_required=least)
            self._loaded = True
        patcher.apply_hooks(hooks)
        return getattr(patcher.model.diffusion_model, method)(*args, **kwargs)
