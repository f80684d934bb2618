"""Writes a MODEL into shared weights, part by part, and its LoRAs beside them for the workers to merge."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import comfy.model_management as memory
import torch

from sparsp_core import comfy_compat
from sparsp_core.engine.model import Model
from sparsp_core.models.loading import gguf, loras, shallow_copy
from sparsp_core.models.loading import state as weights
from sparsp_core.models.loading.files import SourceFile
from sparsp_core.models.loading.loras import Merger
from sparsp_core.weights.shared import ModuleSize, PartState, SharedWeights, lay_out

_SCALE_BYTES = 8  # for each row of a quantised matrix, which may have more scales once it is quantised anew


@dataclass(kw_only=True)
class _Module:
    """A module to load. The host merges its LoRA `patches`, unless they are `described` for a worker to do it."""

    name: str
    replica: Any
    state: dict[str, Any]
    patches: dict[str, loras.Patches]
    described: dict[str, Any] | None
    at_use: bool
    casts: bool


class ModelLoader:
    """Lays out a model's shared weights, which `fill` then writes. With `delegate`, workers merge what they can."""

    def __init__(self, model: Model, delegate: bool) -> None:
        self._patcher = patcher = model.patcher
        replica = shallow_copy.unpatched(patcher)
        self._is_gguf = model.build_config["gguf"] is not None
        self._applied = loras.applied(patcher, replica)
        replica.diffusion_model = model.controlnets.onto(replica.diffusion_model, model.adapter)
        kind = type(patcher) if self._is_gguf else None
        self._merger = Merger(replica, patcher.load_device, patcher.offload_device, model.dtype, kind)
        self._delegate = delegate and not self._is_gguf
        self._parts = [
            [entry for name, module in part.items() if (entry := self._examine(name, module)).state]
            for part in weights.parts(replica.diffusion_model, model.layers)
        ]
        states = (entry.state for part in self._parts for entry in part)
        self._source = SourceFile(
            patcher, [t for state in states for t in state.values() if isinstance(t, torch.Tensor)]
        )
        self.file = self._source.file
        self.parts = lay_out([{entry.name: self._need(entry) for entry in part} for part in self._parts])
        self.order = [len(self._parts) - 2, len(self._parts) - 1, *range(len(self._parts) - 2)]  # as calls use them
        self.to_merge = [index for index in self.order if self._loras(index)]
        needs = [
            {name: ModuleSize.of(value) for name, value in self._loras(i).items()} for i in range(len(self._parts))
        ]
        self.lora_parts = lay_out(needs if self.to_merge else [])

    def _state(self, name: str, module: Any) -> dict[str, Any]:
        state, patches = weights.portable(module), self._applied.get(name, {})
        if not self._is_gguf or name.startswith("sides."):
            return state
        return {key: gguf.export(t, loras.full_name(name, key), patches.get(key, [])) for key, t in state.items()}

    def _examine(self, name: str, module: Any) -> _Module:
        applied = self._applied.get(name, {})
        patches = {key: each for key, each in applied.items() if not gguf.is_quantised(getattr(module, key))}
        at_use = loras.patched_at_use(self._patcher, module, patches)
        casts = at_use or not (
            self._is_gguf or (comfy_compat.is_dynamic(self._patcher) and comfy_compat.can_cast(module))
        )
        if loras.resizes(module, patches):  # only the result shows how much space it needs
            self._merger.merge(name, patches, at_use=False)
            patches, casts = {}, False
        described = {key: loras.describe(each) for key, each in patches.items()} if self._delegate else {}
        delegated = bool(described) and None not in described.values()
        return _Module(
            name=name,
            replica=module,
            state=self._state(name, module),
            patches=patches,
            described=described if delegated else None,
            at_use=at_use,
            casts=casts,
        )

    def _need(self, entry: _Module) -> ModuleSize:
        def as_cast(key: str, value: Any) -> Any:
            if not entry.casts or not isinstance(value, torch.Tensor):
                return value
            dtype = weights.built_dtype(entry.replica, key, value)
            return value if dtype == value.dtype else torch.empty(value.shape, dtype=dtype, device="meta")

        state = {key: as_cast(key, value) for key, value in entry.state.items()}
        if not entry.patches:
            return ModuleSize.of(state, self._source.locate)
        return ModuleSize.of(state, spare=_SCALE_BYTES * len(entry.replica.weight) if "comfy_quant" in state else 0)

    def _loras(self, index: int) -> dict[str, Any]:
        return {entry.name: (entry.described, entry.at_use) for entry in self._parts[index] if entry.described}

    def _states(self, index: int, check: Callable[[], None]) -> Iterator[tuple[str, Any]]:
        for entry in self._parts[index]:
            check()
            if entry.casts:
                weights.cast_as_built(entry.replica)
            if merges := bool(entry.patches and not entry.described):
                self._merger.merge(entry.name, entry.patches, entry.at_use)
            state = self._state(entry.name, entry.replica)
            entry.replica._parameters = {}  # what was cast or merged now lives only as long as the state
            if merges:  # it is stored whole, also its tensors that the file could serve
                state |= {key: value.clone() for key, value in state.items() if self._in_file(value)}
            yield entry.name, state

    def _in_file(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and self._source.locate(value) is not None

    def fill(self, shared: SharedWeights, for_workers: SharedWeights | None, check: Callable[[], None]) -> None:
        with torch.inference_mode():
            for index in self.order:
                if raw := index in self.to_merge:
                    assert for_workers
                    for_workers.write(index, self._loras(index).items(), PartState.FINAL)
                shared.write(
                    index, self._states(index, check), PartState.RAW if raw else PartState.FINAL, self._source.locate
                )
        if any(entry.patches and not entry.described for part in self._parts for entry in part):
            memory.soft_empty_cache()
