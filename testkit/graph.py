"""Builds a workflow in API format, node by node."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", "COMFY_DYNAMICCOMBO_V3")


@dataclass(frozen=True)
class Output:
    """A node's first output. Index it for another."""

    node: str
    slot: int = 0

    def __getitem__(self, slot: int) -> "Output":
        return Output(self.node, slot)


@dataclass(frozen=True)
class Input:
    name: str
    kind: str
    options: Mapping[str, Any]

    @property
    def is_widget(self) -> bool:
        return self.options.get("widgetType", self.kind) in WIDGET_TYPES

    @property
    def default(self) -> Any:
        first = next(iter(self.options.get("options", ())), "")
        return self.options.get("default", first["key"] if isinstance(first, dict) else first)


def inputs_of(info: Mapping[str, Any]) -> list[Input]:
    """A node's inputs in order, from its entry in /object_info."""
    found = []
    for group in ("required", "optional"):
        for name, (kind, *rest) in info["input"].get(group, {}).items():
            options = rest[0] if rest else {}
            found.append(
                Input(name, "COMBO", {**options, "options": kind})
                if isinstance(kind, list)
                else Input(name, kind, options)
            )
    return found


class Graph:
    """Widgets that are not given take the defaults in `info`, a server's /object_info."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        self.info = info
        self.nodes: dict[str, dict[str, Any]] = {}

    def add(self, kind: str, title: str = "", /, **given: Any) -> Output:
        inputs = {entry.name: entry.default for entry in inputs_of(self.info[kind]) if entry.is_widget}
        inputs |= {name: [v.node, v.slot] if isinstance(v, Output) else v for name, v in given.items() if v is not None}
        key, meta = str(len(self.nodes) + 1), {"title": title or self.info[kind]["display_name"] or kind}
        self.nodes[key] = {"class_type": kind, "_meta": meta, "inputs": inputs}
        return Output(key)
