"""The proxy that takes the network's place in ComfyUI's model object, and forwards its calls to the pool."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparsp_core.engine.model import Model, is_own
from sparsp_core.models.loading import loras, shallow_copy


def _named(method: Any, args: Sequence[Any], inputs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(list(inspect.signature(method).parameters)[1:], args, strict=False)) | inputs


def _no_memory(*_: Any, **__: Any) -> int:
    return 0


def proxy_model(model: Model, forward: Callable[..., Any], call: Callable[..., Any] | None = None) -> Any:
    """A copy of ComfyUI's model object with this MODEL's object patches, and a `NetworkProxy` for its network."""
    patcher, replica = model.patcher, shallow_copy.shallow(model.patcher.model)
    for path in patcher.object_patches.keys() | patcher.object_patches_backup.keys():
        if "." not in path:
            setattr(replica, path, patcher.get_model_object(path))
    del replica.diffusion_model
    network, unknown_class = loras.with_patched_shapes(patcher), not is_own(replica, model.adapter_name)
    replica.diffusion_model = NetworkProxy(network, forward, call, model.adapter.weighted_calls, unknown_class)
    replica.manual_cast_dtype = model.dtype
    replica.memory_required = _no_memory  # so ComfyUI hands over every branch at once
    return replica


class _MethodProxy:
    """A proxy for a method or a module, whose attributes are the real ones but which is run by `call`."""

    def __init__(self, real: Any, call: Callable[..., Any]) -> None:
        self._real, self._call = real, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


class NetworkProxy:
    """A proxy that has the network's attributes, but whose forward is the given function.

    `call` runs the `weighted` methods, given their name. Any other part may need weights too if the network is
    `unknown_class`, or if it is ComfyUI's model class that calls it, as none does on the hosts that the adapters know.
    """

    def __init__(
        self,
        network: Any,
        forward: Callable[..., Any],
        call: Callable[..., Any] | None,
        weighted: Sequence[str],
        unknown_class: bool,
    ) -> None:
        self._network, self._remote, self._call = network, forward, call
        self._weighted, self._unknown_class = weighted, unknown_class

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._network, name)
        runs = inspect.ismethod(found) or (name in self._network._modules and not hasattr(found, "__len__"))
        unknown = self._unknown_class or sys._getframe(1).f_globals.get("__name__") == "comfy.model_base"
        own = unknown and runs and not hasattr(torch.nn.Module, name)
        if self._call and (own or name in self._weighted):
            return _MethodProxy(found, functools.partial(self._call, name))
        return found

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if any(inputs.get("transformer_options", {}).get("wrappers", {}).get("diffusion_model", {}).values()):
            replica = shallow_copy.shallow(self._network)
            replica._forward = self._forward
            if hasattr(type(replica), "_forward"):
                return type(replica).forward(replica, *args, **inputs)  # it calls the wrappers, and they `_forward`
        return self._remote(_named(type(self._network).forward, args, inputs))

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        return self._remote(_named(type(self._network)._forward, args, inputs), inner=True)
