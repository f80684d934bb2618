"""The patches of one model call that must run inside the network, and so on the workers."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sparsp_core.models.adapter import OVERRIDE
from sparsp_core.models.minimax import block_sparse
from sparsp_core.patches import kernels
from sparsp_core.transport.values import is_plain, leaves


def layer_patch(options: Mapping[str, Any], hook: tuple[str, int]) -> Any:
    """Returns the patch that these transformer options put in a layer's place, or None."""
    return options.get("patches_replace", {}).get("dit", {}).get(hook)


def _only(nested: Any, wanted: Callable[[Any], bool]) -> Any:
    def kept(item: Any) -> bool:
        parts = item[2:] if isinstance(item, tuple) else [item]  # a hook or a variable
        return all(isinstance(part, Mapping | list) or is_plain(part) or wanted(part) for part in parts)

    if isinstance(nested, Mapping):
        return {key: _only(item, wanted) for key, item in nested.items() if kept(item)}
    return [_only(item, wanted) for item in nested if kept(item)] if isinstance(nested, list) else nested


@dataclass(frozen=True, kw_only=True)
class PatchSet:
    """The patches that workers apply. `objects` are by path in the network, and `options` are those with code."""

    objects: dict[str, Any] = field(default_factory=dict)
    kernels: dict[str, Any] = field(default_factory=dict)  # the attention that a file names, by its module's path
    hooks: list[tuple[Any, ...]] = field(default_factory=list)  # these two are as in `Found`
    variables: list[tuple[Any, ...]] = field(default_factory=list)
    added: dict[str, Any] = field(default_factory=dict)  # attributes that nodes have left on modules, by their paths
    injections: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    compiling: dict[str, Any] | None = None  # torch.compile's arguments

    @property
    def _parts(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name not in ("compiling", "added")}

    @property
    def patches(self) -> list[Any]:
        parts = self._parts | {"variables": [value for *_, value in self.variables]}
        return [leaf for leaf in leaves(parts) if not is_plain(leaf)]

    @property
    def only_attention(self) -> bool:
        """Whether it does nothing but choose attention's kernel, and so holds nothing while a layer is under way."""
        options = [key for key in self.options if key not in (OVERRIDE, "context_window", "patches_replace")]
        options += [
            patch for patch in leaves(self.options.get("patches_replace", [])) if not block_sparse.recognises(patch)
        ]
        objects = [patch for patch in self.objects.values() if not kernels.stands_for_one(patch)]
        code = [value for *_, value in self.variables if callable(value)]
        return not (options or objects or code or self.hooks or self.injections or self.compiling)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def only(self, wanted: Callable[[Any], bool]) -> "PatchSet":
        return dataclasses.replace(self, **_only(self._parts, wanted))
