"""The proxy that takes the network's place in ComfyUI's model object, and forwards its calls to the pool."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from sparsp_core.engine.model import Model, is_own
from sparsp_core.models.loading import loras, shallow_copy
from sparsp_core.patches import rules

_AROUND_NETWORK = "diffusion_model"  # ComfyUI's name for this kind of wrapper
_CALLED = "_compiled_call_impl"  # torch calls this in a module's place. Unlike `forward`, no pack patches it


def _named(method: Any, args: Sequence[Any], inputs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(list(inspect.signature(method).parameters)[1:], args, strict=False)) | inputs


def _no_memory(*_: Any, **__: Any) -> int:
    return 0


def proxy_model(model: Model, forward: Callable[..., Any], call: Callable[..., Any]) -> Any:
    """A copy of ComfyUI's model object with this MODEL's object patches, and a `NetworkProxy` for its network."""
    patcher, replica = model.patcher, shallow_copy.shallow(model.patcher.model)
    for path in patcher.object_patches.keys() | patcher.object_patches_backup.keys():
        if "." not in path:
            setattr(replica, path, patcher.get_model_object(path))
    del replica.diffusion_model
    replica.diffusion_model = NetworkProxy(model, forward, call, not is_own(replica, model.adapter_name))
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

    `call` runs the adapter's weighted calls, given their name. Any other part may need weights too if the network is
    `unknown_class`, or if it is ComfyUI's model class that calls it, as none does on the hosts that the adapters know.
    """

    def __init__(
        self, model: Model, forward: Callable[..., Any], call: Callable[..., Any], unknown_class: bool
    ) -> None:
        self._model, self._network = model, loras.with_patched_shapes(model.patcher)
        self._remote, self._call, self._unknown_class = forward, call, unknown_class

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._network, name)
        runs = inspect.ismethod(found) or (name in self._network._modules and not hasattr(found, "__len__"))
        unknown = self._unknown_class or sys._getframe(1).f_globals.get("__name__") == "comfy.model_base"
        own = unknown and runs and not hasattr(torch.nn.Module, name)
        if own or name in self._model.adapter.weighted_calls:
            return _MethodProxy(found, functools.partial(self._call, name))
        return found

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        network, options = self._model.network, inputs.get("transformer_options", {})
        wrappers = options.get("wrappers", {}).get(_AROUND_NETWORK, {})
        if not (any(wrappers.values()) and hasattr(type(network), "_forward")):
            return self._remote(_named(type(network).forward, args, inputs))
        last = {_AROUND_NETWORK: wrappers | {rules.KEY: [self._innermost]}}
        inputs["transformer_options"] = options | {"wrappers": options["wrappers"] | last}
        with self._diverted(True):
            return type(network).forward(network, *args, **inputs)

    def _innermost(self, _: Any, *args: Any, **inputs: Any) -> Any:
        with self._diverted(False):
            return self._remote(_named(type(self._model.network)._forward, args, inputs), inner=True)

    def _run_part(self, path: str, *args: Any, **kwargs: Any) -> Any:
        with self._diverted(False):
            return self._call(path, *args, **kwargs)

    @functools.cached_property
    def _parts(self) -> list[tuple[dict[str, Any], Any, Any]]:
        """The attributes of each module that has weights, with its own way to be called and ours."""
        modules = [
            (path, each)
            for path, each in self._model.patches.modules.items()
            if path and any(True for _ in each.parameters())
        ]
        return [(vars(each), getattr(each, _CALLED), functools.partial(self._run_part, path)) for path, each in modules]

    @contextlib.contextmanager
    def _diverted(self, on: bool) -> Iterator[None]:
        """Sends a wrapper's own calls of the network's modules to `call`. Here they lack their card and their LoRAs."""

        def switch(ours: bool) -> None:
            for attributes, own, diversion in self._parts:
                attributes.pop(_CALLED, None)
                attributes.update({_CALLED: diversion if ours else own} if ours or own else {})

        switch(on)
        try:
            yield
        finally:
            switch(not on)
