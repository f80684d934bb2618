"""A MODEL as the host sees it: the facts for planning, and a stand-in whose network runs on the pool."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, Literal

import torch

from sparsp_core import limits
from sparsp_core.attention.settings import Attention, AttentionSettings
from sparsp_core.attention.tiles import Grid
from sparsp_core.host import mismatch, sides
from sparsp_core.host.families import family_of
from sparsp_core.host.families.base import Args
from sparsp_core.host.families.long_video import LongVideo
from sparsp_core.host.mismatch import UnfitError
from sparsp_core.host.model import adapters, grafts, loras, patches, twins, versions, weights
from sparsp_core.host.model.parcel import leaves
from sparsp_core.host.model.stand_in import Remote
from sparsp_core.parallel.dispatch import Item
from sparsp_core.parallel.job import Patching
from sparsp_core.patches.find import Finder
from sparsp_core.plan.work import Network
from sparsp_core.transport.values import is_plain

Grain = Literal["item", "branch", "call"]  # what one job has of a model call
_ASSUMED_LAYERS, _ASSUMED_COPIES = 40, 16  # for a network with no adapter; the latter as in plan/memory.py


def _no_memory(*_: Any, **__: Any) -> int:
    return 0


def _rows_of(value: Any, rows: slice, count: int) -> Any:
    if isinstance(value, torch.Tensor):
        return value[rows] if value.ndim and len(value) == count else value
    if type(value) in (list, tuple):
        return type(value)(_rows_of(part, rows, count) for part in value)
    return value


def batch_of(inputs: Args) -> int:
    return len(inputs["x"] if isinstance(inputs["x"], torch.Tensor) else inputs["x"][0])


class Model:
    """Making one refuses what is known not to run on the pool. Its `switches` replace torch's present ones.

    `adapter` names the class whose adapter it uses, and is empty if there is none. `whole` is its network together
    with its side networks.
    """

    def __init__(self, patcher: Any, socket: str = "model") -> None:
        self.patcher, self.socket, self.name = patcher, socket, type(patcher.model).__name__
        self.switches: dict[str, Any] = {}
        self.dense = True
        with mismatch.of_model(self.name):
            patches.check_model(patcher)
            self.fit = patches.fit_of(patcher)
            self.blueprint = weights.blueprint(patcher, socket)
            self.network = patcher.get_model_object("diffusion_model")
            self.dtype: torch.dtype = patcher.get_model_object("manual_cast_dtype") or patcher.model_dtype()
            self.grafts = grafts.Grafts(patcher)
            self.finder = Finder(patcher, self.grafts.beside_new_ones())
            self._replaced = self.finder.find().attributes.keys()
            self.use_adapter(adapters.chosen(patcher.model))
            self.facts(0)  # which reads all that the adapter names, before any worker is started for it

    def use_adapter(self, adapter: str) -> None:
        self.adapter, self.family = adapter, family_of(self.patcher.model, adapter)
        self.whole = self.grafts.onto(self.network, self.family)
        self.layers = sides.layers_of(self.family, self.whole)
        self.blueprint |= self.grafts.blueprint(self.whole)
        if not adapters.is_own(self.patcher.model, adapter):
            self.blueprint["adapter"] = adapter
        if not adapter:
            names = list(inspect.signature(type(self.network).forward).parameters)
            if names[1:2] != ["x"]:
                raise self.no_adapter("its network is called in an unusual way")
            self.fit.whole = True
            self.fit.note(
                f"SparSP has no adapter for {self.name}, so only its branches of guidance and its batch items run "
                "side by side."
            )

    def no_adapter(self, cause: str) -> UnfitError:
        return UnfitError(f"SparSP has no adapter for {self.name}, and {cause}", "")

    @functools.cached_property
    def versions(self) -> list[tuple[int, str]]:
        """Of the model's weights and LoRAs, and then of each side network's."""
        return [(versions.of_weights(each), versions.of_loras(each)) for each in (self.patcher, *self.grafts.patchers)]

    def digest(self) -> str:
        return weights.digest(self.patcher, self.versions[0][0])

    @property
    def key(self) -> str:
        """Its name on the workers. It changes with the weights."""
        return " ".join(
            map(str, (self.patcher.patches_uuid, self.versions, self.dtype, self.adapter, *self.grafts.keys))
        )

    def attention(self, settings: AttentionSettings, experts: int) -> Attention:
        """The settings as this model will use them, which also decides its `grid`."""
        if self.family.dense_only and settings.pattern != "dense":
            self.fit.note(f"SparSP Attention is set aside, because its patterns do not fit {self.name}'s attention.")
            settings = AttentionSettings()
        self.dense = settings.pattern == "dense"
        return settings.resolve(self.family.published(experts))

    def grid(self, inputs: Args) -> Grid:
        """The tokens that are divided among the ranks."""
        grid = self.family.grid(inputs)
        further = self.family.further_tokens(inputs) // grid.area if self.dense else 0
        return Grid(grid.latents + further, grid.height, grid.width)

    def long_video(self) -> LongVideo | None:
        own = adapters.is_own(self.patcher.model, self.adapter)
        video = self.family.long_video(self.name) if own else None
        return video and self.grafts.long_video(video)

    @functools.cached_property
    def wrapped(self) -> bool:
        """Whether its patches need a stock guider around each call."""
        return bool(patches.around_calls(self.patcher))

    @property
    def listed_patches(self) -> list[Any]:
        patcher = self.patcher
        listed = [self.grafts.other_options, patcher.object_patches, patcher.injections, patches.around_calls(patcher)]
        return [each for each in leaves(listed) if not is_plain(each)]

    @functools.cached_property
    def modules(self) -> dict[str, Any]:
        """The network's own modules by name, although a clone's object patches may be in their place just now."""
        found, unseen = {}, [("", self.network)]
        while unseen:
            name, found[name] = unseen.pop()
            for key, child in found[name]._modules.items():
                path = f"{name}.{key}".lstrip(".")
                if (
                    child := self.patcher.object_patches_backup.get(loras.PREFIX + path, child)
                ) is not None and path not in self._replaced:
                    unseen.append((path, child))
        return found

    @functools.cached_property
    def names(self) -> dict[int, str]:
        """The module of each module and parameter, by id."""
        own = [(name, each) for name, module in self.modules.items() for each in (module, *module._parameters.values())]
        return {id(each): name for name, each in own if each is not None}

    @property
    def sizes(self) -> list[int]:
        return weights.sizes(self.whole, self.layers)

    def facts(self, prompt_tokens: int) -> Network:
        def weights_in(module: Any) -> int:
            return int(getattr(module, "in_features", 0) * getattr(module, "out_features", 0))

        if not self.adapter:
            return self._facts_without_adapter(sum(map(weights_in, self.whole.modules())))
        inside = [
            (re.search(self.family.prompt_side, name) is not None, weights_in(module))
            for layer in self.layers
            for root in layer.modules
            for name, module in self.whole.get_submodule(root).named_modules()
        ]
        heads, head_width = self.family.attention_shape(self.network)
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
        """Its width is made up, so that the planner comes to the memory that ComfyUI expects a call to take."""
        token_bytes = self.family.patch**2 * self.patcher.model.memory_required([1, 1, 1024, 1024]) / 2**20
        return Network(
            width=max(1, int(token_bytes / _ASSUMED_COPIES / self.dtype.itemsize)),
            heads=1,
            layer_weights=weight_count // _ASSUMED_LAYERS,
            layer_bytes=tuple(self.sizes[:-1]),
            other_bytes=self.sizes[-1],
            value_bytes=self.dtype.itemsize,
        )

    def stand_in(self, forward: Callable[..., Any], call: Callable[..., Any] | None = None) -> Any:
        """A copy of ComfyUI's model object with this MODEL's object patches, and `forward` for a network."""
        twin = twins.shallow(self.patcher.model)
        for path in self.patcher.object_patches.keys() | self.patcher.object_patches_backup.keys():
            if "." not in path:
                setattr(twin, path, self.patcher.get_model_object(path))
        del twin.diffusion_model
        network, strange = loras.with_patched_shapes(self.patcher), not adapters.is_own(twin, self.adapter)
        twin.diffusion_model = Remote(network, forward, call, self.family.weighted_calls, strange)
        twin.manual_cast_dtype = self.dtype
        twin.memory_required = _no_memory  # so ComfyUI hands over every branch at once
        return twin

    def items(self, inputs: Args, patching: Patching, grain: Grain) -> list[Item]:
        """A model call with plain options, cut into jobs."""
        inputs = dict(self.family.sendable(inputs))
        options, count = inputs.pop("transformer_options"), batch_of(inputs)
        branches = options.get("cond_or_uncond") or [0]
        grid, items, batch = self.grid(inputs), [], count // len(branches)
        limits.at_most("The number of tokens in a window", grid.tokens, limits.WINDOW_TOKENS, "Use a smaller size.")
        if grain == "call":
            return [Item({**inputs, "transformer_options": options}, grid, (-count, sum(branches)), patching)]
        size = 1 if grain == "item" else batch
        for first in range(0, count, size):
            branch, item = divmod(first, batch)
            own = {name: _rows_of(value, slice(first, first + size), count) for name, value in inputs.items()}
            own["transformer_options"] = {**options, "cond_or_uncond": [branches[branch]]}
            if "uuids" in options:
                own["transformer_options"]["uuids"] = options["uuids"][branch : branch + 1]
            items.append(Item(own, grid, (branches[branch], item), patching))
        return items


def joined(outputs: list[Any], device: torch.device) -> Any:
    """Batch items' outputs as the output of one model call."""
    if isinstance(outputs[0], torch.Tensor):
        return torch.cat(outputs).to(device)
    return [torch.cat(streams).to(device) for streams in zip(*outputs, strict=True)]
