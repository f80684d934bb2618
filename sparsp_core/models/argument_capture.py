"""Captures the arguments of modules that a model calls outside its layers' hooks, where a worker has no real tokens."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from sparsp_core.models.adapter import Args

CAPTURED = "sparsp_captured"  # in a hook's arguments: the calls captured so far in this forward, by name


class ArgumentCapture(torch.nn.Module):
    """Replaces a module: records its arguments, except the tokens `x`, under `name`, and returns a neutral `answer`."""

    def __init__(self, real: Any, captured: dict[str, list[Args]], name: str, answer: Callable[[Args], Any]) -> None:
        super().__init__()
        self._signature, self._captured, self._name, self._answer = (
            inspect.signature(real.forward),
            captured,
            name,
            answer,
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(self._signature.bind(*args, **kwargs).arguments)
        self._captured.setdefault(self._name, []).append({key: value for key, value in given.items() if key != "x"})
        return self._answer(given)


def capture(network: Any, modules: Mapping[str, Any], path: str, answer: Callable[[Args], Any]) -> None:
    """Replaces the module at `path` with an `ArgumentCapture`, and keeps the real one as `network.real[path]`."""
    parent, _, name = path.rpartition(".")
    vars(network).setdefault("real", {})[path] = modules[path]
    setattr(modules[parent], name, ArgumentCapture(modules[path], network.captured, path, answer))
