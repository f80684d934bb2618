"""Layouts that span machines: which workers to try in which order, what crosses the network, and why."""

import itertools
from collections.abc import Iterator, Sequence

from sparsp_core.planner import cost
from sparsp_core.planner.layout import Layout
from sparsp_core.planner.work import Card, Work


def _by_machine(cards: Sequence[Card], workers: Sequence[int]) -> list[list[int]]:
    """Groups workers by machine. ComfyUI's own comes first, and the others as their first workers do."""
    groups: dict[str, list[int]] = {"": []}
    for worker in workers:
        groups.setdefault(cards[worker].machine, []).append(worker)
    return [group for group in groups.values() if group]


def home(cards: Sequence[Card], workers: Sequence[int]) -> list[int]:
    """Returns the workers that may decode: one machine's, as a spatially parallel VAE swaps edges in every layer."""
    return _by_machine(cards, workers)[0]


def choices(cards: Sequence[Card], speeds: Sequence[float], by_speed: list[int], may_drop: bool) -> list[list[int]]:
    """The sets of workers that are worth a try, each with its fastest first."""
    if not may_drop or not by_speed:
        return [by_speed]
    groups = _by_machine(cards, by_speed)
    found = [group[:count] for group in groups for count in range(len(group), 0, -1)]
    for count, most in itertools.product(range(2, len(groups) + 1), sorted(set(map(len, groups)))):
        chosen = [worker for worker in by_speed if any(worker in group[:most] for group in groups[:count])]
        found += [[w for w in chosen if speeds[w] >= least] for least in sorted({speeds[w] for w in chosen})]
    return [list(workers) for workers in dict.fromkeys(map(tuple, found))]


def _in_turns(cards: Sequence[Card], workers: Sequence[int]) -> list[int]:
    return [w for turn in itertools.zip_longest(*_by_machine(cards, workers)) for w in turn if w is not None]


def grids(cards: Sequence[Card], chosen: Sequence[int], stages: int) -> Iterator[tuple[tuple[int, ...], ...]]:
    """Yields grids of workers by stage and rank: a machine as stages, as a lane of a stage, or as a lane of all."""

    def cut(workers: Sequence[int]) -> list[Sequence[int]]:
        ranks = len(chosen) // stages
        return [workers[start : start + ranks] for start in range(0, len(chosen), ranks)]

    together = cut([worker for group in _by_machine(cards, chosen) for worker in group])
    options = together, [_in_turns(cards, stage) for stage in together], cut(_in_turns(cards, chosen))
    yield from dict.fromkeys(tuple(map(tuple, option)) for option in options)


def ranks_span_machines(cards: Sequence[Card], layout: Layout) -> bool:
    """Whether ranks that share a model call's tokens are on different machines."""
    lanes = layout.lanes_for(layout.lanes)
    return any(len({cards[w].machine for w in stage}) > 1 for lane in lanes for stage in lane.workers)


def allows_ranks(work: Work, cards: Sequence[Card], workers: Sequence[int]) -> bool:
    """Whether the network moves one copy of the hidden state in the time that one card takes for a whole layer."""
    hidden = sum(work.most_tokens) * work.network.width * work.network.value_bytes
    rates = [route.bytes for worker in workers for route in cards[worker].routes.values()]
    return not rates or hidden / min(rates) < 1 / max(cost.speed(work, cards[worker]) for worker in workers)


def upload_seconds(work: Work, cards: Sequence[Card], layout: Layout) -> float:
    """Seconds to upload the weights that the other machines do not have yet."""
    lacking = {
        (card.machine, layer): work.experts * work.network.layer_bytes[layer] / card.routes[""].bytes
        for worker in layout.members
        for card in [cards[worker]]
        for layer in card.lacks.intersection(layout.layers(layout.stage_of(worker)))
    }
    return sum(lacking.values())


def explain(cards: Sequence[Card], layout: Layout, near: float | None, far: float | None) -> list[str]:
    """Says in a sentence what each other machine does. `near` and `far` are the best seconds without any, and with."""
    used, lines = {cards[worker].machine for worker in layout.members}, []
    for name, route in {card.machine: card.routes[""] for card in cards if card.machine}.items():
        if name not in used:
            part = "is left out"
        elif len(used) == 1:
            part = "does all the work"
        elif ranks_span_machines(cards, layout):
            part = "shares each model call's tokens"
        elif any(len({cards[worker].machine for worker in stage}) > 1 for stage in layout.workers):
            part = "takes whole branches or batch items"
        else:
            part = "holds some of the layers"
        lines.append(f"The machine {name} ({route}) {part}.")
    if lines and near and far:
        lines[-1] += f" The job is predicted to take {far:,.1f} s with other machines, and {near:,.1f} s without."
    return lines
