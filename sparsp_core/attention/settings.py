"""Sparse attention's settings: as the user gives them, and with the model's published values filled in."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sparsp_core.attention.patterns import PATTERNS, Dynamic, Pattern, Radial, Sol, Sparge
from sparsp_core.attention.placement import owners_for, traffic
from sparsp_core.attention.tiles import Grid
from sparsp_core.errors import InputError
from sparsp_core.planner.work import Sparsity


@dataclass(frozen=True, kw_only=True)
class AttentionDefaults:
    """A model family's default attention settings. `patterns` names those published for it; the rest borrow Wan's."""

    patterns: tuple[str, ...] = ()
    radial_decay: float = 0.2
    radial_sink: bool = False
    dense_steps: float = 0.24
    dense_layers: int = 1


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Attention settings with every default filled in."""

    pattern: Pattern
    dense_steps: float = 1.0
    dense_layers: int = 0
    published: bool = True

    def dense_count(self, steps: int) -> int:
        return math.ceil(round(self.dense_steps * steps, 6))

    def sparse_from(self, sigmas: Sequence[float]) -> float:
        """Returns the sigma at or below which model calls are sparse. `sigmas` are those at which the steps start."""
        dense = self.dense_count(len(sigmas))
        return sigmas[dense] * (1 + 1e-5) if dense < len(sigmas) else -1.0

    def sparsity(self, grid: Grid, steps: int) -> Sparsity | None:
        """What the planner needs to know of the pattern."""
        pattern = self.pattern
        if self.dense_count(steps) >= steps:
            return None

        def share(ranks: int) -> float:
            if ranks == 1 or not isinstance(pattern, Radial):
                return 1.0
            return traffic(mask, tiles.sizes, torch.tensor(owners_for(pattern, grid, (1.0,) * ranks)), ranks)

        if isinstance(pattern, Radial):
            tiles = pattern.query_tiles(grid)
            mask = pattern.mask(grid, tiles)
        return Sparsity(
            density=pattern.density(grid),
            traffic=functools.cache(share),
            dense_calls=self.dense_count(steps),
            dense_layers=self.dense_layers,
            dynamic=isinstance(pattern, Dynamic),
        )

    def to_json(self) -> dict[str, object]:
        if self.pattern.name == "dense":
            return {"pattern": "dense"}
        values = self.pattern.to_json()
        return {
            "pattern": values.pop("name"),
            **{f"{self.pattern.name}_{name}": value for name, value in values.items()},
            "dense_steps": self.dense_steps,
            "dense_layers": self.dense_layers,
            "published_for_this_model": self.published,
        }


@dataclass(frozen=True, kw_only=True)
class AttentionSettings:
    """Attention settings as the user gives them. A value of -1 is taken from the model's published settings."""

    pattern: str = "dense"
    dense_steps: float = -1
    dense_layers: int = -1
    radial_decay: float = -1
    sparge_keep: float = -1
    sol_tau: float = -1

    def __post_init__(self) -> None:
        if self.pattern not in PATTERNS:
            raise InputError(f"pattern is {self.pattern!r}. Choose one of: {', '.join(PATTERNS)}.")
        for name, highest in (("dense_steps", 1), ("radial_decay", 1), ("sparge_keep", 1), ("sol_tau", 10)):
            value = getattr(self, name)
            if value != -1 and not 0 <= value <= highest:
                raise InputError(
                    f"{name} is {value}. Set it between 0 and {highest}, or to -1 for the model's default."
                )
        if self.sparge_keep == 0:
            raise InputError("sparge_keep is 0, which would keep no keys. Set it above 0, or to -1 for the default.")

    def resolve(self, published: AttentionDefaults) -> Attention:
        def given(value: float, default: float) -> float:
            return default if value == -1 else value

        if self.pattern == "dense":
            return Attention(pattern=Pattern())
        patterns = {
            "radial": Radial(given(self.radial_decay, published.radial_decay), published.radial_sink),
            "sparge": Sparge(given(self.sparge_keep, 0.5), likeness=0.4),
            "sol": Sol(given(self.sol_tau, 1.0)),
        }
        sol = self.pattern == "sol"
        return Attention(
            pattern=patterns[self.pattern],
            dense_steps=given(self.dense_steps, 0.2 if sol else published.dense_steps),
            dense_layers=int(given(self.dense_layers, 1 if sol else published.dense_layers)),
            published=self.pattern in published.patterns,
        )
