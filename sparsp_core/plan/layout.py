"""How a pool's workers are arranged for a job."""

import math
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Layout:
    """`workers[stage][rank]` holds the layers cuts[stage] to cuts[stage + 1], and a share of the tokens by `speeds`.

    The ranks can part into `lanes` that each take whole jobs, such as one branch of guidance, and so exchange less.
    With `whole`, a job's tokens are never split: each lane is one rank, and the ranks beyond the lanes rest.
    Lanes that are `apart`, as on different machines, never join.
    """

    workers: tuple[tuple[int, ...], ...]
    cuts: tuple[int, ...]
    speeds: tuple[float, ...]
    exchange: str = "routed"
    dense_exchange: str = "routed"
    decoder: int = 0
    lanes: int = 1
    whole: bool = False
    apart: bool = False

    @property
    def stages(self) -> int:
        return len(self.workers)

    @property
    def ranks(self) -> int:
        return len(self.speeds)

    @property
    def members(self) -> list[int]:
        return [worker for stage in self.workers for worker in stage]

    def layers(self, stage: int) -> range:
        return range(self.cuts[stage], self.cuts[stage + 1])

    def stage_of(self, worker: int) -> int:
        return next(stage for stage, workers in enumerate(self.workers) if worker in workers)

    def lanes_for(self, jobs: int) -> list["Layout"]:
        """The parts that take a pass's jobs in turn. Lanes join where that makes the jobs divide among them."""
        count = min(self.lanes, jobs) if self.whole or self.apart else math.gcd(self.lanes, jobs)
        step = self.ranks if self.whole else self.lanes if self.apart else count
        return [
            replace(self, workers=tuple(s[i::step] for s in self.workers), speeds=self.speeds[i::step], lanes=1)
            for i in range(count)
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "stages": self.stages,
            "ranks": self.ranks,
            "lanes": self.lanes,
            "workers": self.workers,
            "layers": [len(self.layers(stage)) for stage in range(self.stages)],
            "token_shares": [round(speed / sum(self.speeds), 3) for speed in self.speeds],
            "exchange": self.exchange,
            "dense_exchange": self.dense_exchange,
            "decoder": self.decoder,
            "swap_group": 0,  # experts never swap, but programs may read this key
        }
