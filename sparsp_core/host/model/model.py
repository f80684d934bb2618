"""A MODEL as the host sees it: the facts for planning, and a stand-in whose network runs on the pool."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from sparsp_core import limits
from sparsp_core.host.families import family_of
from sparsp_core.host.families.base import Args
from sparsp_core.host.model import loras, patches, twins, weights
from sparsp_core.parallel.dispatch import Item
from sparsp_core.parallel.job import Patching
from sparsp_core.plan.work import Network


class _Remote:
    """It looks like the network, but its forward and its other weighted methods are the given functions."""

    def __init__(self, network: Any, forward: Callable[..., Any], methods: dict[str, Callable[..., Any]]) -> None:
        self._network, self._remote = network, forward
        vars(self).update(methods)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def __call__(self, x: Any, timestep: Any, **inputs: Any) -> Any:
        if any(inputs["transformer_options"].get("wrappers", {}).get("diffusion_model", {}).values()):
            twin = twins.shallow(self._network)
            twin._forward = self._forward
            return type(twin).forward(twin, x, timestep, **inputs)  # it calls the wrappers, and they `_forward`
        return self._remote({"x": x, "timestep": timestep, **inputs})

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        names = list(inspect.signature(type(self._network)._forward).parameters)[1:]
        return self._remote(dict(zip(names, args, strict=False)) | inputs, inner=True)


def _no_memory(*_: Any, **__: Any) -> int:
    return 0


def _item_of(value: Any, index: int, count: int) -> Any:
    if isinstance(value, torch.Tensor):
        return value[index : index + 1] if value.ndim and len(value) == count else value
    if type(value) in (list, tuple):
        return type(value)(_item_of(part, index, count) for part in value)
    return value


class Model:
    """Making one refuses what is known not to run on the pool. Its `switches` replace torch's present ones."""

    def __init__(self, patcher: Any, socket: str = "model") -> None:
        self.patcher, self.socket = patcher, socket
        self.family = family_of(patcher.model, socket)
        patches.check_model(patcher)
        self.fit = patches.fit_of(patcher)
        self.switches: dict[str, Any] = {}
        self.blueprint = weights.blueprint(patcher, socket)
        self.network = patcher.get_model_object("diffusion_model")
        self.layers = self.family.layers(self.network)
        self.dtype: torch.dtype = patcher.get_model_object("manual_cast_dtype") or patcher.model_dtype()

    @property
    def key(self) -> str:
        """Its name on the workers. It changes with the weights."""
        return f"{self.patcher.patches_uuid} {self.dtype}"

    @functools.cached_property
    def wrapped(self) -> bool:
        """Whether its patches need a stock guider around each call."""
        return bool(patches.around_calls(self.patcher))

    @functools.cached_property
    def modules(self) -> dict[str, Any]:
        """The network's own modules by name, although a clone's object patches may be in their place just now."""
        found, unseen = {}, [("", self.network)]
        while unseen:
            name, found[name] = unseen.pop()
            for key, child in found[name]._modules.items():
                path = f"{name}.{key}".lstrip(".")
                if (child := self.patcher.object_patches_backup.get(loras.PREFIX + path, child)) is not None:
                    unseen.append((path, child))
        return found

    @functools.cached_property
    def names(self) -> dict[int, str]:
        """The module of each module and parameter, by id."""
        own = [(name, each) for name, module in self.modules.items() for each in (module, *module._parameters.values())]
        return {id(each): name for name, each in own if each is not None}

    def avoid_bf16(self) -> None:
        if self.dtype == torch.bfloat16:
            supported = self.patcher.model.model_config.supported_inference_dtypes
            self.dtype = torch.float16 if torch.float16 in supported else torch.float32
            self.blueprint["force_cast"] = True

    @property
    def sizes(self) -> list[int]:
        return weights.sizes(self.network, self.layers)

    def facts(self, prompt_tokens: int) -> Network:
        def weights_in(module: Any) -> int:
            return int(getattr(module, "in_features", 0) * getattr(module, "out_features", 0))

        inside = [
            (re.search(self.family.prompt_side, name) is not None, weights_in(module))
            for layer in self.layers
            for root in layer.modules
            for name, module in self.network.get_submodule(root).named_modules()
        ]
        heads, head_width = self.family.attention_shape(self.network)
        outside = sum(map(weights_in, self.network.modules())) - sum(count for _, count in inside)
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

    def stand_in(self, forward: Callable[..., Any], call: Callable[..., Any] | None = None) -> Any:
        """A copy of ComfyUI's model object with this MODEL's object patches, and `forward` for a network."""
        twin = twins.shallow(self.patcher.model)
        for path in self.patcher.object_patches.keys() | self.patcher.object_patches_backup.keys():
            if "." not in path:
                setattr(twin, path, self.patcher.get_model_object(path))
        del twin.diffusion_model
        methods = {name: functools.partial(call, name) for name in self.family.weighted_calls} if call else {}
        twin.diffusion_model = _Remote(loras.with_patched_shapes(self.patcher), forward, dict(methods))
        twin.manual_cast_dtype = self.dtype
        twin.memory_required = _no_memory  # so ComfyUI hands over every branch at once
        return twin

    def items(self, inputs: Args, patching: Patching, together: bool) -> list[Item]:
        """A model call with plain options, cut into batch items unless they must stay `together`."""
        inputs = dict(self.family.sendable(inputs))
        options = inputs.pop("transformer_options")
        count = len(inputs["x"] if isinstance(inputs["x"], torch.Tensor) else inputs["x"][0])
        branches = options.get("cond_or_uncond") or [0]
        grid, items = self.family.grid(inputs), []
        limits.at_most("The number of tokens in a window", grid.tokens, limits.WINDOW_TOKENS, "Use a smaller size.")
        if together:
            return [Item({**inputs, "transformer_options": options}, grid, (-count, sum(branches)), patching)]
        for index in range(count):
            branch, item = divmod(index, count // len(branches))
            own = {name: _item_of(value, index, count) for name, value in inputs.items()}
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
