"""How a film's calls are shared among lanes, in simulated time, and when the planner takes lanes for it."""

import contextlib
import dataclasses
from types import SimpleNamespace

import pytest
import torch

from sparsp_core.attention.patterns import Pattern
from sparsp_core.attention.settings import Attention
from sparsp_core.attention.tiles import Grid
from sparsp_core.blocks import scheduler
from sparsp_core.cli.plan import describe, parse_machines
from sparsp_core.planner import planner
from sparsp_core.planner.blocks import BlockSettings
from sparsp_core.planner.layout import Layout
from sparsp_core.planner.profiles import MODELS

STEPS = 8


class Clock:
    """A pool whose workers take their requests in order, and share a call's tokens at no cost."""

    def __init__(self, speeds):
        self.speeds, self.now, self.free, self.open = speeds, 0.0, [0.0] * len(speeds), []

    def submit(self, workers, request):
        start = max(self.now, *(self.free[worker] for worker in workers))
        end = start + request.model_call.spread.grid.latents / sum(self.speeds[worker] for worker in workers)
        for worker in workers:
            self.free[worker] = end
        self.open.append(SimpleNamespace(workers=workers, end=end, done=False))
        return self.open[-1]

    def wait(self):
        first = min((each for each in self.open if not each.done), key=lambda each: each.end)
        self.now, first.done = first.end, True


class Clip:
    def __init__(self, submit):
        self.submit, self.request, self.passes, self.share_done, self.in_flight = submit, None, 0, 0, 0

    def launch(self):
        if launches := not self.in_flight:
            self.request, self.passes, self.in_flight = self.submit(), self.passes + 1, 1
        return launches

    def land(self):
        if lands := self.in_flight and self.request.done:
            self.in_flight, self.share_done = 0, self.passes // STEPS
        return lands


@pytest.mark.parametrize("speeds", [(1, 1), (1, 0.4), (1, 1, 0.5, 0.5)])
@pytest.mark.parametrize("lengths", [(21,) * 6, (5, 9, 13, 5, 21), (3, 3, 3, 3, 3, 21, 21)])
def test_unequal_shots_and_cards_keep_all_busy_to_the_end(speeds, lengths):
    from sparsp_core.engine.dispatch import Dispatcher, Item

    clock, lanes = Clock(speeds), len(speeds)
    layout = Layout(workers=(tuple(range(lanes)),), cuts=(0, 1), speeds=speeds, lanes=lanes)
    dispatcher = Dispatcher(clock, layout, Attention(pattern=Pattern()))

    def task(latents):
        item = Item({"x": torch.zeros(1)}, Grid(latents, 8, 8), (0, 0))
        clip = Clip(lambda: dispatcher.submit("model", [item], False, "")[0])
        return [scheduler.Task(lambda: contextlib.nullcontext(clip), STEPS, latents)]

    def on_width(shots):
        dispatcher.shots = shots

    scheduler.run(list(map(task, lengths)), clock.wait, most_passes=2 * lanes, on_width=on_width)
    assert STEPS * sum(lengths) / sum(speeds) / clock.now > 0.9


@pytest.mark.parametrize(("cards", "network"), [("2x4090", "1"), ("4090,3090", "1"), ("4090/4090", "0.1")])
def test_the_planner_gives_a_films_shots_whole_cards(cards, network):
    clip, found = (
        describe(MODELS["wan-1.3b"], (832, 480), 81, 4, 1, BlockSettings()),
        parse_machines(cards, network=network),
    )
    film = dataclasses.replace(clip, side_by_side=6, repeats=6).as_batch(2)
    chosen, alone = (
        planner.choose(film, each, planner.Constraints(may_drop_cards=True)) for each in (found, found[:1])
    )
    assert (chosen.layout.lanes, chosen.layout.stages) == (2, 1)
    assert chosen.seconds < 0.75 * alone.seconds
