"""What the host's model object has in the place of its network."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparsp_core.host.model import twins


def _named(method: Any, args: Sequence[Any], inputs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(list(inspect.signature(method).parameters)[1:], args, strict=False)) | inputs


class _Elsewhere:
    """A method or a module, which can be looked at here but is run by `call`."""

    def __init__(self, real: Any, call: Callable[..., Any]) -> None:
        self._real, self._call = real, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


class Remote:
    """It looks like the network, but its forward is the given function.

    `call` runs the `weighted` methods, given their name. Any other part may need weights too if the network is
    `strange`, or if it is ComfyUI's model class that calls it, as none does on the hosts that the adapters know.
    """

    def __init__(
        self,
        network: Any,
        forward: Callable[..., Any],
        call: Callable[..., Any] | None,
        weighted: Sequence[str],
        strange: bool,
    ) -> None:
        self._network, self._remote, self._call = network, forward, call
        self._weighted, self._strange = weighted, strange

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._network, name)
        runs = inspect.ismethod(found) or (name in self._network._modules and not hasattr(found, "__len__"))
        unknown = self._strange or sys._getframe(1).f_globals.get("__name__") == "comfy.model_base"
        own = unknown and runs and not hasattr(torch.nn.Module, name)
        if self._call and (own or name in self._weighted):
            return _Elsewhere(found, functools.partial(self._call, name))
        return found

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if any(inputs.get("transformer_options", {}).get("wrappers", {}).get("diffusion_model", {}).values()):
            twin = twins.shallow(self._network)
            twin._forward = self._forward
            if hasattr(type(twin), "_forward"):
                return type(twin).forward(twin, *args, **inputs)  # it calls the wrappers, and they `_forward`
        return self._remote(_named(type(self._network).forward, args, inputs))

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        return self._remote(_named(type(self._network)._forward, args, inputs), inner=True)
