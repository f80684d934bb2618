"""A MODEL's side networks, on the host: grafted onto its own, so that their weights travel like any others."""

import sys
from collections.abc import Iterator
from typing import Any

import comfy.ops
import torch

from sparsp_core.host import sides
from sparsp_core.host.families.base import Args, Family
from sparsp_core.host.families.long_video import LongVideo
from sparsp_core.host.mismatch import UnfitError
from sparsp_core.host.model import twins, weights


class Grafts:
    def __init__(self, patcher: Any) -> None:
        self._patcher = patcher
        rest, self._patches = sides.taken_from(patcher.model_options.get("transformer_options", {}))
        self.other_options = patcher.model_options | {"transformer_options": rest}
        self.patchers = [patch.model_patch for patch in self._patches.values()]
        self.keys = [side.patches_uuid for side in self.patchers]
        self.uncuttable = [kind.title for kind in map(sides.kind_of, self._patches) if not kind.by_windows]

    def onto(self, network: Any, family: Family) -> Any:
        """A twin of the network with twins of them, or itself if there are none."""
        if not self._patches:
            return network
        network, grafts = twins.shallow(network), {}
        for name, patch in self._patches.items():
            kind = sides.kind_of(name)
            if not isinstance(family, kind.family) or patch.model_patch.patches:
                raise UnfitError(f"SparSP cannot run {kind.title} with this model")
            grafts[name] = twins.shallow(kind.network(patch, len(family.layers(network))), deep=True)
        network.sides = torch.nn.ModuleDict(grafts)
        return network

    def beside_new_ones(self) -> Iterator[tuple[Any, Any]]:
        """Each side network, with one that is built as a worker builds it."""
        for name, patch in self._patches.items():
            network = (kind := sides.kind_of(name)).network(patch, sys.maxsize)
            common = {"operations": comfy.ops.manual_cast, "dtype": None, "device": torch.device("meta")}
            yield network, kind.build(kind.shape(network), **common)

    def blueprint(self, whole: Any) -> Args:
        def quantised_as(side: Any) -> torch.dtype | None:
            return next((m.factory_kwargs["dtype"] for m in side.modules() if hasattr(m, "factory_kwargs")), None)

        if not self._patches:
            return {}
        return {
            "sides": {name: (sides.kind_of(name).shape(side), quantised_as(side)) for name, side in whole.sides.items()}
        }

    def options(self, inputs: Args) -> Args:
        """For a model call, in the place of their patches."""
        found = sides.taken_from(inputs["transformer_options"])[1]
        if [patch.model_patch.patches_uuid for patch in found.values()] != self.keys:
            raise UnfitError("A node changes the model's side networks during sampling")
        values = {name: sides.kind_of(name).values(patch, inputs) for name, patch in found.items()}
        return {sides.VALUES: {name: each for name, each in values.items() if each is not None}} if found else {}

    def decisive_options(self) -> Any:
        """The MODEL's options for a job's identity, without what side networks' patches remember of earlier runs."""
        if not self._patches:
            return self._patcher.model_options
        own = [(weights.digest(p.model_patch), sides.kind_of(name).decisive(p)) for name, p in self._patches.items()]
        return self.other_options, own

    def long_video(self, video: LongVideo) -> LongVideo:
        for name, patch in self._patches.items():
            video = sides.kind_of(name).long_video(video, patch, self._patcher)
        return video
