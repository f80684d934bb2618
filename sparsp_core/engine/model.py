"""A MODEL as the engine sees it: its adapter, its name on the workers, and its size."""

import functools
import inspect
import re
import weakref
from typing import Any

import torch

from sparsp_core import comfy_compat
from sparsp_core.attention.settings import Attention, AttentionSettings
from sparsp_core.attention.tiles import Grid
from sparsp_core.models import mismatch, registry
from sparsp_core.models.adapter import Args
from sparsp_core.models.loading import controlnets, files, state
from sparsp_core.models.long_video import LongVideo
from sparsp_core.models.mismatch import UnfitError
from sparsp_core.patches import rules
from sparsp_core.patches.find import Found
from sparsp_core.patches.model_patches import ModelPatches
from sparsp_core.planner.work import Network
from sparsp_core.pool.model_requests import Problem

_ASSUMED_LAYERS, _ASSUMED_COPIES = 40, 16  # for a network with no adapter; the latter as in planner/memory.py

AdapterFindings = dict[
    frozenset[str], Problem | None
]  # by the inputs that a call had, which decide its path through the model
_findings: "weakref.WeakKeyDictionary[Any, AdapterFindings]" = weakref.WeakKeyDictionary()


def adapter_findings(model: Any) -> AdapterFindings:
    return _findings.setdefault(model, {})


def kind_of_call(inputs: Args) -> frozenset[str]:
    return frozenset(name for name, value in inputs.items() if value is not None)


def chosen(model: Any) -> str:
    refuted = any(problem and problem.kind == "unfit" for problem in adapter_findings(model).values())
    return "" if refuted else registry.adapter_name(model)


def is_own(model: Any, adapter: str) -> bool:
    return (type(model).__module__, type(model).__name__) == ("comfy.model_base", adapter)


def is_proven(model: Any, adapter: str) -> bool:
    """Whether the pack's tests have compared this very class with stock, on this very ComfyUI."""
    return is_own(model, adapter) and comfy_compat.version() in comfy_compat.VERSIONS


class Model:
    """A MODEL with its adapter and its patches. Making one refuses what is known not to run on the pool.

    `adapter_name` is the class whose adapter it uses, or "" if there is none. `whole` is its network together with its
    ControlNets. `flags` are the back-end flags that its callbacks set for a run.
    """

    def __init__(self, patcher: Any, attention: AttentionSettings | None = None, socket: str = "model") -> None:
        self.patcher, self.socket, self.name = patcher, socket, type(patcher.model).__name__
        self.asked_attention, self.dynamic = attention or AttentionSettings(), comfy_compat.is_dynamic(patcher)
        self.flags: dict[str, Any] = {}
        with mismatch.of_model(self.name):
            rules.check_model(patcher)
            self.findings = rules.findings_of(patcher)
            self.build_config = state.build_config(patcher, socket)
            self.network = patcher.get_model_object("diffusion_model")
            self.dtype: torch.dtype = patcher.get_model_object("manual_cast_dtype") or patcher.model_dtype()
            self.controlnets = controlnets.ControlNets(patcher)
            self.patches = ModelPatches(patcher, self.controlnets)
            self.use_adapter(chosen(patcher.model))
            self.facts(0)  # which reads all that the adapter names, before any worker is started for it

    def use_adapter(self, name: str) -> None:
        self.adapter_name, self.adapter = name, registry.adapter_of(self.patcher.model, name)
        self.whole = self.controlnets.onto(self.network, self.adapter)
        self.layers = registry.layers_of(self.adapter, self.whole)
        self.build_config |= self.controlnets.build_config(self.whole)
        if not is_own(self.patcher.model, name):
            self.build_config["adapter"] = name
        if not name:
            if list(inspect.signature(type(self.network).forward).parameters)[1:2] != ["x"]:
                raise self.no_adapter("its network is called in an unusual way")
            self.findings.whole = True
            self.findings.note(
                f"SparSP has no adapter for {self.name}, so only its branches of guidance and its batch items run "
                "side by side."
            )
        if self.adapter.dense_only and self.asked_attention.pattern != "dense":
            self.findings.note(
                f"SparSP Attention is set aside, because its patterns do not fit {self.name}'s attention."
            )

    def runs_apart(self, name: str) -> bool:
        """Whether any worker can run this method or module of the network by itself."""
        in_layer = any(f"{name}.".startswith(f"{path}.") for layer in self.layers for path in layer.modules)
        outer = bool(self.adapter_name) and name in self.patches.modules and not in_layer
        return outer or name in self.adapter.weighted_calls

    def no_adapter(self, cause: str) -> UnfitError:
        return UnfitError(f"SparSP has no adapter for {self.name}, and {cause}", "")

    @functools.cached_property
    def versions(self) -> list[tuple[int, str]]:
        """The versions of the model's weights and LoRAs, and then those of each ControlNet."""
        return [(files.of_weights(each), files.of_loras(each)) for each in (self.patcher, *self.controlnets.patchers)]

    def digest(self) -> str:
        return state.digest(self.patcher, self.versions[0][0])

    @property
    def key(self) -> str:
        """The model's name on the workers, which changes with its weights."""
        return " ".join(
            map(str, (self.patcher.patches_uuid, self.versions, self.dtype, self.adapter_name, *self.controlnets.keys))
        )

    @property
    def quick_hash(self) -> str:
        """A cheap hash of the model's weights, for guessing whether another machine has them too."""
        return f"{state.quick_hash(self.patcher)} {self.dtype} {self.sizes}"

    @property
    def dense(self) -> bool:
        return self.adapter.dense_only or self.asked_attention.pattern == "dense"

    @property
    def allows_micro_batches(self) -> bool:
        """Whether several parts of a rank's tokens can be in a layer at once. Workers decide for each model call."""
        patch_set = rules.divide(self.patcher, self.patcher.model_options.get("transformer_options", {}), Found())[1]
        return patch_set.only_attention and not self.adapter.forward.attends and not self.controlnets.patchers

    def attention(self, experts: int) -> Attention:
        """The attention settings, with this model's published values in the place of the automatic ones."""
        settings = AttentionSettings() if self.adapter.dense_only else self.asked_attention
        return settings.resolve(self.adapter.published(experts))

    def grid(self, inputs: Args) -> Grid:
        """The tokens that are divided among the ranks."""
        grid = self.adapter.grid(inputs)
        further = self.adapter.further_tokens(inputs) // grid.area if self.dense else 0
        return Grid(grid.latents + further, grid.height, grid.width)

    def long_video(self) -> LongVideo | None:
        own = is_own(self.patcher.model, self.adapter_name)
        video = self.adapter.long_video(self.name) if own else None
        return video and self.controlnets.long_video(video)

    @property
    def sizes(self) -> list[int]:
        return state.sizes(self.whole, self.layers)

    def facts(self, prompt_tokens: int) -> Network:
        def weights_in(module: Any) -> int:
            return int(getattr(module, "in_features", 0) * getattr(module, "out_features", 0))

        if not self.adapter_name:
            return self._facts_without_adapter(sum(map(weights_in, self.whole.modules())))
        inside = [
            (re.search(self.adapter.prompt_side, name) is not None, weights_in(module))
            for layer in self.layers
            for root in layer.modules
            for name, module in self.whole.get_submodule(root).named_modules()
        ]
        heads, head_width = self.adapter.attention_shape(self.network)
        outside = sum(map(weights_in, self.whole.modules())) - sum(count for _, count in inside)
        return Network(
            width=heads * head_width,
            heads=heads,
            layer_weights=sum(count for for_prompt, count in inside if not for_prompt) // len(self.layers),
            layer_bytes=tuple(self.sizes[:-1]),
            other_bytes=self.sizes[-1],
            value_bytes=self.dtype.itemsize,
            prompt_tokens=prompt_tokens,
            prompt_flops=2 * prompt_tokens * sum(n for for_prompt, n in inside if for_prompt) / len(self.layers),
            entry_flops=2 * prompt_tokens * outside,
        )

    def _facts_without_adapter(self, weight_count: int) -> Network:
        """Returns the planner's facts, with a width made up to give the memory that ComfyUI expects a call to take."""
        token_bytes = self.adapter.patch**2 * self.patcher.model.memory_required([1, 1, 1024, 1024]) / 2**20
        return Network(
            width=max(1, int(token_bytes / _ASSUMED_COPIES / self.dtype.itemsize)),
            heads=1,
            layer_weights=weight_count // _ASSUMED_LAYERS,
            layer_bytes=tuple(self.sizes[:-1]),
            other_bytes=self.sizes[-1],
            value_bytes=self.dtype.itemsize,
        )
