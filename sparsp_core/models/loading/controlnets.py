"""Attaches a MODEL's ControlNets to its network on the host, so that their weights travel like any others."""

import sys
from collections.abc import Iterator
from typing import Any

import comfy.ops
import torch

from sparsp_core import comfy_compat
from sparsp_core.models import registry
from sparsp_core.models.adapter import Args, ModelAdapter
from sparsp_core.models.loading import shallow_copy, state
from sparsp_core.models.long_video import LongVideo
from sparsp_core.models.mismatch import UnfitError


class ControlNets:
    def __init__(self, patcher: Any) -> None:
        self._patcher = patcher
        rest, self._patches = registry.split_controlnets(patcher.model_options.get("transformer_options", {}))
        self.other_options = patcher.model_options | {"transformer_options": rest}
        self.patchers = [patch.model_patch for patch in self._patches.values()]
        self.keys = [controlnet.patches_uuid for controlnet in self.patchers]
        self.uncuttable = [kind.title for kind in map(registry.controlnet_kind, self._patches) if not kind.by_windows]

    def onto(self, network: Any, adapter: ModelAdapter) -> Any:
        """Returns a shallow copy of the network with the ControlNets attached, or the network if there are none."""
        if not self._patches:
            return network
        network, controlnets = shallow_copy.shallow(network), {}
        for name, patch in self._patches.items():
            kind = registry.controlnet_kind(name)
            if not isinstance(adapter, kind.adapter) or patch.model_patch.patches:
                raise UnfitError(f"SparSP cannot run {kind.title} with this model")
            controlnets[name] = shallow_copy.shallow(kind.network(patch, len(adapter.layers(network))), deep=True)
        network.sides = torch.nn.ModuleDict(controlnets)
        return network

    def with_rebuilt(self) -> Iterator[tuple[Any, Any]]:
        """Yields each ControlNet, paired with an empty one that is built as a worker builds it."""
        for name, patch in self._patches.items():
            network = (kind := registry.controlnet_kind(name)).network(patch, sys.maxsize)
            common = {"operations": comfy.ops.manual_cast, "dtype": None, "device": torch.device("meta")}
            yield network, kind.build(kind.shape(network), **common)

    def build_config(self, whole: Any) -> Args:
        def quantised_as(controlnet: Any) -> torch.dtype | None:
            return next((m.factory_kwargs["dtype"] for m in controlnet.modules() if comfy_compat.is_quantised(m)), None)

        if not self._patches:
            return {}
        return {
            "sides": {
                name: (registry.controlnet_kind(name).shape(controlnet), quantised_as(controlnet))
                for name, controlnet in whole.sides.items()
            }
        }

    def options(self, inputs: Args) -> Args:
        """Returns the transformer options that replace the ControlNets' patches in a model call."""
        found = registry.split_controlnets(inputs["transformer_options"])[1]
        if [patch.model_patch.patches_uuid for patch in found.values()] != self.keys:
            raise UnfitError("A node changes the model's ControlNets during sampling")
        values = {name: registry.controlnet_kind(name).values(patch, inputs) for name, patch in found.items()}
        return (
            {registry.CONTROLNET_VALUES: {name: each for name, each in values.items() if each is not None}}
            if found
            else {}
        )

    def decisive_options(self) -> Any:
        """Returns the MODEL's options for a job's identity, without state that ControlNets keep from earlier runs."""
        if not self._patches:
            return self._patcher.model_options
        own = [
            (state.digest(p.model_patch), registry.controlnet_kind(name).decisive(p))
            for name, p in self._patches.items()
        ]
        return self.other_options, own

    def long_video(self, video: LongVideo) -> LongVideo:
        for name, patch in self._patches.items():
            video = registry.controlnet_kind(name).long_video(video, patch, self._patcher)
        return video
