"""The patches that one MODEL has, and the names by which a worker knows the modules that they refer to."""

import functools
from typing import Any

from sparsp_core.models.loading import loras
from sparsp_core.models.loading.controlnets import ControlNets
from sparsp_core.patches import kernels, rules
from sparsp_core.patches.find import Finder
from sparsp_core.transport.values import is_plain, leaves


class ModelPatches:
    """A MODEL's patches: those that it names are `listed`, and `finder` looks for those that a pack put elsewhere."""

    def __init__(self, patcher: Any, controlnets: ControlNets) -> None:
        self.patcher, self._controlnets = patcher, controlnets
        self._network = patcher.get_model_object("diffusion_model")
        self.finder = Finder(patcher, controlnets.with_rebuilt())
        self._replaced = self.finder.find().attributes.keys()

    @functools.cached_property
    def wrapped(self) -> bool:
        """Whether the patches need a stock guider around each model call."""
        return bool(rules.around_calls(self.patcher))

    @property
    def listed(self) -> list[Any]:
        patcher, options = self.patcher, self._controlnets.other_options
        listed = [options, patcher.object_patches, patcher.injections, rules.around_calls(patcher)]
        return [each for each in leaves(listed) if not is_plain(each)]

    @property
    def attention_override(self) -> Any:
        """The workflow's attention override, or else the first kernel that a file names, or None."""
        named = map(kernels.as_override, kernels.of(self.patcher).values())
        return rules.overrides_attention(self.patcher) or next(named, None)

    @functools.cached_property
    def modules(self) -> dict[str, Any]:
        """The network's own modules by name, although a clone's object patches may be in their place just now."""
        found, unseen = {}, [("", self._network)]
        while unseen:
            name, found[name] = unseen.pop()
            for key, child in found[name]._modules.items():
                path = f"{name}.{key}".lstrip(".")
                own = self.patcher.object_patches_backup.get(loras.PREFIX + path, child)
                if own is not None and path not in self._replaced:
                    unseen.append((path, own))
        return found

    @functools.cached_property
    def names(self) -> dict[int, str]:
        """The name of the module that each module is, or that each parameter belongs to, by id."""
        own = [(name, each) for name, module in self.modules.items() for each in (module, *module._parameters.values())]
        return {id(each): name for name, each in own if each is not None}
