"""A job: one forward pass of one batch item, through every stage."""

from dataclasses import dataclass
from typing import Any

from sparsp_core.attention.routing import Spread


@dataclass(frozen=True, kw_only=True)
class Job:
    """Layers from `first_sparse` on use the spread's pattern.

    `keep` is an entry to make in the feature cache (its name, first latent and count) and `use` one to read (its
    name, and whether this is the last use); `drop` names entries that no job will read. With `observe`, each
    worker reports what a dynamic pattern chose.
    """

    model: str
    label: str
    workers: tuple[tuple[int, ...], ...]
    spread: Spread
    first_sparse: int | None
    exchange: str
    dense_exchange: str
    keep: tuple[str, int, int] | None = None
    use: tuple[str, bool] | None = None
    drop: tuple[str, ...] = ()
    observe: bool = False

    def to_plain(self) -> dict[str, Any]:
        return {**vars(self), "spread": self.spread.to_json()}

    @classmethod
    def from_plain(cls, values: dict[str, Any]) -> "Job":
        return cls(**{**values, "spread": Spread.from_json(values["spread"])})
