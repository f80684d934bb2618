"""The patches of one model call that must run inside the network, and so on the workers."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sparsp_core.transport.values import is_plain

OVERRIDE = "optimized_attention_override"


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, Mapping | list | tuple):
        for item in nested.values() if isinstance(nested, Mapping) else nested:
            yield from leaves(item)
    else:
        yield nested


def _only(nested: Any, wanted: Callable[[Any], bool]) -> Any:
    def kept(item: Any) -> bool:
        return isinstance(item, Mapping | list) or is_plain(item) or wanted(item)

    if isinstance(nested, Mapping):
        return {key: _only(item, wanted) for key, item in nested.items() if kept(item)}
    return [_only(item, wanted) for item in nested if kept(item)] if isinstance(nested, list) else nested


@dataclass(frozen=True, kw_only=True)
class Parcel:
    """`objects` are object patches by their path in the network, and `options` the transformer options with code."""

    objects: dict[str, Any]
    injections: list[Any]
    options: dict[str, Any]
    compiling: dict[str, Any] | None  # torch.compile's arguments

    @property
    def patches(self) -> list[Any]:
        return [leaf for leaf in leaves([self.objects, self.injections, self.options]) if not is_plain(leaf)]

    def __bool__(self) -> bool:
        return bool(self.objects or self.injections or self.options or self.compiling)

    def only(self, wanted: Callable[[Any], bool]) -> "Parcel":
        objects, injections, options = _only([self.objects, self.injections, self.options], wanted)
        return dataclasses.replace(self, objects=objects, injections=injections, options=options)
