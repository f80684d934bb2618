"""How a pool's workers are arranged for a job, and how work is divided among unequal cards."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from sparsp_core.planner.micro_batches import MicroBatching
from sparsp_core.planner.work import Card


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A job's workers by stage and rank, with the layers of each stage and the token share of each rank.

    `workers[stage][rank]` holds the layers cuts[stage] to cuts[stage + 1], and a share of the tokens by `speeds`. The
    ranks can part into `lanes` that each take whole model calls, such as one branch of guidance, and so exchange less.
    With `whole`, a model call's tokens are never split: each lane is one rank, and the ranks beyond the lanes rest.
    Lanes that are `apart`, as on different machines, never join. `micro_batching` applies to dense attention.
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
    micro_batching: MicroBatching = field(default_factory=MicroBatching)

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

    def lanes_for(self, model_calls: int) -> list["Layout"]:
        """Returns the lanes that take a pass's model calls in turn. Lanes join where that makes the calls divide."""
        count = min(self.lanes, model_calls) if self.whole or self.apart else math.gcd(self.lanes, model_calls)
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
            "micro_batches": self.micro_batching.count,
            "decoder": self.decoder,
            "swap_group": 0,  # experts never swap, but programs may read this key
        }


_ALIKE = 1.2  # cards measured within this ratio count as equal, since measurements are noisy
_ALIKE_CORES = 1.4  # a CPU core loses up to a quarter of its speed while its sibling thread is busy


def relative(cards: Sequence[Card], measured: Sequence[float]) -> list[float]:
    """Each card's speed relative to the fastest."""
    alike = _ALIKE_CORES if all(card.name == "cpu" or card.copies_compete for card in cards) else _ALIKE
    levels: list[float] = []
    for speed in sorted(measured, reverse=True):
        if not levels or levels[-1] > alike * speed:
            levels.append(speed)
    return [round(min(level for level in levels if level >= speed) / levels[0], 2) or 0.01 for speed in measured]


@dataclass(frozen=True)
class Divisible:
    """A decode that workers can divide into `units`, which are rows or layers.

    A worker that takes part has at least `least` of them. It holds `whole_bytes`, and its share of `divided_bytes`.
    """

    units: int
    least: int
    whole_bytes: int
    divided_bytes: int


def _deal(work: Divisible, speeds: Mapping[int, float], room: Mapping[int, int]) -> tuple[float, float, dict[int, int]]:
    """Gives each unit to the worker that has room and would finish first. Returns the shortage, time and counts."""
    counts = dict.fromkeys(speeds, min(work.least, work.units))

    def burden(worker: int, count: int) -> tuple[float, float]:
        return max(0, work.whole_bytes + work.divided_bytes * count / work.units - room[worker]), count / speeds[worker]

    for _ in range(work.units - sum(counts.values())):
        counts[min(counts, key=lambda worker: burden(worker, counts[worker] + 1))] += 1
    shortages, times = zip(*(burden(worker, count) for worker, count in counts.items()), strict=True)
    return max(shortages), max(times), counts


def divide(work: Divisible, cards: Sequence[Card], workers: Sequence[int]) -> dict[int, range]:
    """Divides a decode's units among those of these workers that help, in their order."""
    speeds = relative(cards, [card.matmul_flops for card in cards])
    room = {worker: cards[worker].memory - cards[worker].overhead for worker in workers}
    least_bytes = work.whole_bytes + work.divided_bytes * work.least / work.units
    best_first = sorted(workers, key=lambda worker: (room[worker] < least_bytes, -speeds[worker], -room[worker] >> 31))
    most = max(1, min(len(workers), work.units // work.least))
    options = [_deal(work, {w: speeds[w] for w in workers if w in best_first[: n + 1]}, room) for n in range(most)]
    *_, counts = min(options, key=lambda option: option[:2])
    stops = accumulate(counts.values())
    return {worker: range(stop - count, stop) for (worker, count), stop in zip(counts.items(), stops, strict=True)}
