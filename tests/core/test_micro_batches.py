"""The order in which micro-batches use the link, what it is predicted to hide, and what the user is told."""

import dataclasses
import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import peers
from sparsp_core.cli.main import main
from sparsp_core.diagnostics import slots
from sparsp_core.planner import planner, profiles
from sparsp_core.planner.blocks import BlockSettings
from sparsp_core.planner.micro_batches import LayerTimes, MicroBatching, simulate_layer

CARD = profiles.CARDS["4090"]
SHARES = st.floats(0, 1)


@settings(derandomize=True, max_examples=200)
@given(st.integers(1, 8), st.integers(0, 9), SHARES, SHARES)
def test_every_part_travels_exactly_once(count, groups, early, eager):
    batching = MicroBatching(count, early, eager)
    for pieces in batching.inputs(groups), batching.outputs(groups):
        parts = [part for piece in pieces for part in itertools.product(*piece)]
        assert sorted(parts) == list(itertools.product(range(count), range(groups)))


@pytest.mark.parametrize("attention", [0.1, 0.3, 0.5, 0.7, 0.9])
@pytest.mark.parametrize("moving", [0.4, 0.8, 1.5])
def test_a_layer_takes_about_the_larger_of_its_compute_and_its_transfer(attention, moving):
    times = LayerTimes(rest=1 - attention, attention=attention, inputs=0.75 * moving, outputs=0.25 * moving)
    assert simulate_layer(times, MicroBatching(), (1.0,), 0) == pytest.approx(1 + moving)
    assert max(1, moving) - 1e-9 <= simulate_layer(times, times.order(8, 0), (0.05,) * 20, 0) < 1.1 * max(1, moving)


def test_a_free_link_gets_none_and_neither_does_a_patch_inside_the_layers():
    def count(link, **constraints):
        work = profiles.MODELS["wan-14b"].work((832, 480), 81, 4, 1, BlockSettings())
        cards = [dataclasses.replace(profiles.with_sage(CARD), link_bytes=link)] * 2
        return planner.choose(
            work, cards, planner.Constraints(by_heads=True, **constraints)
        ).layout.micro_batching.count

    assert (count(25e9), count(5.3e9, micro_batches=False)) == (1, 1)
    assert count(5.3e9) > 1


def gain(capsys, *arguments):
    assert main(["plan", "--attention", "Sage", *arguments]) == 0
    return float(re.search(r"^Gain +([0-9.]+) times", capsys.readouterr().out, re.MULTILINE)[1])


def test_the_plan_takes_sage_and_each_cards_slot(capsys):
    wide, narrow = gain(capsys, "--cards", "2x4090@x16"), gain(capsys, "--cards", "4090@x16, RTX 4090 @ PCIe 3.0 x4")
    assert 1.9 < wide < 2
    assert 1.4 < narrow < gain(capsys, "--cards", "4090@x16,4090:x4") < wide
    assert gain(capsys, "--cards", "2x4090", "--link", "5.3") > 1.8
    for model in "MiniMax H3", "ltx-2":
        assert 1.2 < gain(capsys, "--model", model, "--frames", "124", "--size", "1344x768") < 2.1
    assert main(["plan", "--cards", "4090@x3"]) == 1
    assert "Write a slot as @x4" in capsys.readouterr().err


@pytest.mark.parametrize(("frames", "latents", "windows"), [(5, 2, 1), (124, 37, 1), (362, 107, 1), (379, 72, 2)])
def test_h3s_frames_come_to_its_latents(frames, latents, windows):
    work = profiles.MODELS["h3"].work((832, 480), frames, 4, 1, BlockSettings())
    assert (work.longest, len(work.plan.windows)) == (latents, windows)


def test_the_doctor_names_a_narrow_slot_and_only_that():
    first, second = profiles.in_slot(CARD, 4, 16), dataclasses.replace(profiles.in_slot(CARD, 3, 4), name="cuda:1")
    assert slots.advice([first, first]) == []
    limit, remedy = slots.advice([first, second])
    now, at_best, in_int8 = map(float, re.findall(r"([0-9.]+) times", limit + remedy))
    assert "cuda:1 moves 2.8 GB/s" in limit
    assert now < in_int8 < at_best <= 2


def test_the_cost_model_stays_near_the_published_figures():
    ratios = sorted(abs(predicted / published - 1) for published, predicted in peers.rows().values())
    assert ratios[-3] < 0.15 < ratios[-1] < 0.25  # docs/figures.md explains the two that are further
