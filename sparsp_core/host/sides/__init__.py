"""Side networks, which become part of a model's own under `sides`, each named by its kind and its turn."""

from collections.abc import Mapping
from typing import Any

from sparsp_core.host.families.base import Args, Family, Layer
from sparsp_core.host.sides.base import Side
from sparsp_core.host.sides.minimax_control import MiniMaxControl
from sparsp_core.host.sides.talk import Talk
from sparsp_core.host.sides.uni3c import Uni3c

VALUES = "sparsp_sides"  # the transformer option with each side network's values for a call
KINDS = {kind.name: kind for kind in (Talk(), Uni3c(), MiniMaxControl())}


def kind_of(name: str) -> Side:
    return KINDS[name.partition("_")[0]]


def taken_from(options: Mapping[str, Any]) -> tuple[Args, dict[str, Any]]:
    """Transformer options without the side networks' patches, and those patches by name."""
    rest, found = dict(options), dict[str, Any]()
    for kind in KINDS.values():
        rest, patches = kind.take(rest)
        found |= {f"{kind.name}_{turn}": patch for turn, patch in enumerate(patches)}
    return rest, found


def layers_of(family: Family, network: Any) -> list[Layer]:
    layers = family.layers(network)
    for name, side in getattr(network, "sides", {}).items():
        for index, layer in enumerate(layers):
            own = kind_of(name).modules(side, index)
            layers[index] = layer.joined(*([f"sides.{name}.{path}" for path in paths] for paths in own))
    return layers
