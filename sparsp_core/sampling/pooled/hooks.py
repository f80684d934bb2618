"""ComfyUI's hooks, which give a prompt its own LoRAs. On the pool, each set of them is a model of its own."""

import uuid
from typing import Any

import comfy.hooks

from sparsp_core.engine.model import Model
from sparsp_core.models.mismatch import UnfitError
from sparsp_core.transport.values import leaves

_FIX = "Load that LoRA with a LoRA loader to use the pool."


class Hooks:
    """A proxy for the MODEL that ComfyUI applies hooks to before each call. It only notes which are `current`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.current: Any = None
        self.variants: dict[tuple[Any, ...], Model] = {}  # by the hooks that they have
        self._strengths: dict[tuple[Any, ...], tuple[float, ...]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model.patcher, name)

    def apply_hooks(self, hooks: Any, transformer_options: Any = None, force_apply: bool = False) -> Any:
        self.current = hooks
        return comfy.hooks.create_transformer_options_from_hooks(self._model.patcher, hooks, transformer_options)

    def model(self) -> Model:
        """The model with the weights that the current hooks give it, at their present strengths."""
        if not (changes := self._model.patcher.get_combined_hook_patches(self.current)):
            return self._model
        which, strengths = zip(*((hook.hook_ref, hook.strength) for hook in self.current.hooks), strict=True)
        if self._strengths.get(which) != strengths:
            self.variants[which], self._strengths[which] = _with(self._model, changes), strengths
        return self.variants[which]


def _with(base: Model, changes: dict[str, list[Any]]) -> Model:
    weights = map(base.patcher.get_model_object, changes)
    if base.build_config["gguf"] or any(w.dtype.itemsize < 2 or type(w).__name__ == "QuantizedTensor" for w in weights):
        raise UnfitError("A prompt has hooks on quantised weights, which the workers would round differently", _FIX)
    if any(isinstance(leaf, str) and leaf == "model_as_lora" for leaf in leaves(changes)):
        raise UnfitError("A prompt has a hook that is a whole model", "Bypass the node that adds it to use the pool.")
    patcher = base.patcher.clone()
    patcher.patches |= {name: patcher.patches.get(name, []) + more for name, more in changes.items()}
    patcher.patches_uuid = uuid.uuid4()
    variant = Model(patcher, base.asked_attention)
    variant.versions, variant.findings = base.versions, base.findings
    return variant


def check(entries: Any, socket: str) -> None:
    for hooks in filter(None, (entry.get("hooks") for entry in entries)):
        if hooks.get_type(comfy.hooks.EnumHookType.AdditionalModels):
            raise UnfitError(f"{socket} has a hook that runs further models beside this one")
