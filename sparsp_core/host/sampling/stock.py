"""What SparSP Model does with a model that the pool cannot run: it leaves it to ComfyUI, on ComfyUI's card."""

from typing import Any

import comfy.model_management as memory
import comfy.sampler_helpers
import torch
from torch.utils import _pytree

from sparsp_core.errors import InputError
from sparsp_core.host.model import patches, titles
from sparsp_core.host.model.model import Model
from sparsp_core.host.model.parcel import leaves
from sparsp_core.host.model.patches import UnfitError


def note(error: Exception) -> str:
    begin = "This ran on one card, as it would without SparSP."
    if isinstance(error, UnfitError):
        return f"{begin} {error.reason}. {error.fix}".strip()
    return f"{begin} {error}" if isinstance(error, InputError) else f"{begin} With its patches: {error}"


def marks(model: Model) -> set[tuple[str, int]]:
    """They gain an entry when code in this process patches the network's modules by itself, which no worker sees."""
    found = set()
    for name, module in model.network.named_modules():
        methods = [
            value
            for key, value in vars(module).items()
            if callable(value) and callable(own := getattr(type(module), key, None))
            if getattr(value, "__func__", None) is not own
        ]
        added = [module, *module._forward_hooks.values(), *module._forward_pre_hooks.values(), *methods]
        found |= {(name, id(each)) for each in added}
    return found


def check_unchanged(model: Model, earlier: set[tuple[str, int]]) -> None:
    if marks(model) - earlier:
        suspects = [model.patcher.callbacks, patches.around_calls(model.patcher)]
        raise UnfitError(f"{titles.titled(leaves(suspects)) or 'A node'} changes the network's modules during sampling")


class OnHost:
    """The real network, which takes over in the middle of a sampling. The calls so far have left no state behind."""

    def __init__(self, model: Model, shape: torch.Size, conds: dict[str, Any]) -> None:
        self._model, self._shape, self._conds = model, shape, conds
        self._loaded = False
        self._dtype = model.patcher.get_model_object("manual_cast_dtype") or model.patcher.model_dtype()

    def call(self, hooks: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        patcher = self._model.patcher
        if not self._loaded or not any(loaded is patcher for loaded in memory.loaded_models(only_currently_used=True)):
            needed, least = comfy.sampler_helpers.estimate_memory(patcher, self._shape, self._conds)
            memory.load_models_gpu([patcher], memory_required=needed, minimum_memory_required=least)
            self._loaded = True
        patcher.apply_hooks(hooks)
        if self._dtype != self._model.dtype:  # the pool's cards had no bf16

            def restored(x: torch.Tensor) -> torch.Tensor:
                return x.to(self._dtype) if x.dtype == self._model.dtype and x.ndim > 1 else x

            args, kwargs = _pytree.tree_map_only(torch.Tensor, restored, (args, kwargs))
        return getattr(patcher.model.diffusion_model, method)(*args, **kwargs)
