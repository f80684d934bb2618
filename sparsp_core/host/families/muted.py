"""Stand-ins for the modules that a model calls outside its layers' hooks, where a worker has no real tokens."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from sparsp_core.host.families.base import Args

HEARD = "sparsp_heard"  # in a hook's arguments: what stand-ins have been called with so far in this forward, by name


class Muted(torch.nn.Module):
    """It notes its arguments under `name`, without the tokens `x`, and gives an `answer` that changes nothing."""

    def __init__(self, real: Any, heard: dict[str, list[Args]], name: str, answer: Callable[[Args], Any]) -> None:
        super().__init__()
        self._signature, self._heard, self._name, self._answer = inspect.signature(real.forward), heard, name, answer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(self._signature.bind(*args, **kwargs).arguments)
        self._heard.setdefault(self._name, []).append({key: value for key, value in given.items() if key != "x"})
        return self._answer(given)


def mute(network: Any, modules: Mapping[str, Any], path: str, answer: Callable[[Args], Any]) -> None:
    """The real module stays within reach, as `network.real[path]`."""
    parent, _, name = path.rpartition(".")
    vars(network).setdefault("real", {})[path] = modules[path]
    setattr(modules[parent], name, Muted(modules[path], network.heard, path, answer))
