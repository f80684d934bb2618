"""What a node asks of the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from sparsp_core.attention.settings import Attention
from sparsp_core.attention.tiles import Grid
from sparsp_core.host.engine.pools import Warm
from sparsp_core.host.model.model import Model
from sparsp_core.plan.layout import Layout
from sparsp_core.plan.work import Card, Decoding, Work
from sparsp_core.pool.settings import PoolSettings


class Vae(Protocol):
    """A VAE that decodes while the pool samples."""

    def needs(self, warm: Warm) -> Decoding: ...

    def instead(self, warm: Warm) -> Decoding | None:
        """What it needs on the host, if the workers have no room and it can run there."""

    def place(self, warm: Warm, cards: Sequence[Card], layout: Layout) -> list[Decoding]:
        """Load it on the layout's workers and time it there. The planner chooses among the ways that it gives."""


@dataclass(frozen=True, kw_only=True)
class Order:
    """`settle` is told whether the workers would rather run "dense" or "sparse", and answers with what the job uses.

    One that is under way keeps what it began with.
    """

    settings: PoolSettings
    models: Sequence[Model]
    attention: Attention
    grid: Grid
    work: Callable[[], Work]
    settle: Callable[[str], str]
    vae: Vae | None = None
