"""How work is divided among cards that may be unequal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from sparsp_core.plan.work import Card

_ALIKE = 1.2  # cards measured within this ratio count as equal, since measurements are noisy
_ALIKE_CORES = 1.4  # a CPU core loses up to a quarter of its speed while its twin thread is busy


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
    """A decode as so many `units`, rows or layers. A worker that takes part has at least `least` of them.

    It then holds `whole_bytes`, and its share of `divided_bytes`.
    """

    units: int
    least: int
    whole_bytes: int
    divided_bytes: int


def _deal(job: Divisible, speeds: Mapping[int, float], room: Mapping[int, int]) -> tuple[float, float, dict[int, int]]:
    """Each unit goes to the worker that has room and would finish first. It gives the shortage and time too."""
    counts = dict.fromkeys(speeds, min(job.least, job.units))

    def burden(worker: int, count: int) -> tuple[float, float]:
        return max(0, job.whole_bytes + job.divided_bytes * count / job.units - room[worker]), count / speeds[worker]

    for _ in range(job.units - sum(counts.values())):
        counts[min(counts, key=lambda worker: burden(worker, counts[worker] + 1))] += 1
    shortages, times = zip(*(burden(worker, count) for worker, count in counts.items()), strict=True)
    return max(shortages), max(times), counts


def divide(job: Divisible, cards: Sequence[Card], workers: Sequence[int]) -> dict[int, range]:
    """The units of each of these workers that helps, in their order."""
    speeds = relative(cards, [card.matmul_flops for card in cards])
    room = {worker: cards[worker].memory - cards[worker].overhead for worker in workers}
    least_bytes = job.whole_bytes + job.divided_bytes * job.least / job.units
    best_first = sorted(workers, key=lambda worker: (room[worker] < least_bytes, -speeds[worker], -room[worker] >> 31))
    most = max(1, min(len(workers), job.units // job.least))
    options = [_deal(job, {w: speeds[w] for w in workers if w in best_first[: n + 1]}, room) for n in range(most)]
    *_, counts = min(options, key=lambda option: option[:2])
    stops = accumulate(counts.values())
    return {worker: range(stop - count, stop) for (worker, count), stop in zip(counts.items(), stops, strict=True)}
