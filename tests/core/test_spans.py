"""Plans for several machines."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsp_core.cli.main import main
from sparsp_core.cli.plan import describe, parse_machines
from sparsp_core.planner import planner, spans
from sparsp_core.planner.blocks import BlockSettings
from sparsp_core.planner.profiles import MODELS

AUTO = planner.Constraints(may_drop_cards=True)


def work(frames, cfg=1, steps=4):
    return describe(MODELS["wan-14b"], (832, 480), frames, steps, cfg, BlockSettings())


def best(job, cards, network="2.5"):
    return planner.choose(job, parse_machines(cards, network=network), AUTO)


@pytest.mark.parametrize(
    ("frames", "cfg", "network", "gain", "stages", "lanes"),
    [(1025, 1, "2.5", 1.7, 2, 1), (81, 5, "2.5", 1.8, 1, 2), (1025, 1, "1", 1.4, 2, 1)],
)
def test_two_pcs_take_stages_or_lanes(frames, cfg, network, gain, stages, lanes):
    found = best(work(frames, cfg), "4090/4090", network)
    assert (found.layout.stages, found.layout.lanes) == (stages, lanes)
    assert gain < best(work(frames, cfg), "4090").seconds / found.seconds < 2


def test_a_hop_that_is_slower_than_its_stage_sets_the_pace():
    job = work(1025)
    hidden = sum(len(window.latents) for window in job.plan.windows) * job.area * 5120 * 2 * 4
    assert (
        planner.choose(job, parse_machines("4090/4090", network="0.1"), planner.Constraints(stages=2)).seconds
        > hidden / 12.5e6
    )


def test_ranks_cross_only_a_network_that_is_fast_enough():
    assert best(work(81), "4090/4090").layout.members == [0]
    assert best(work(81), "4090/4090", "100").layout.ranks == 2


def test_lanes_on_different_machines_never_join():
    layout = best(work(81, 5), "2x4090/2x4090").layout
    assert [lane.members for lane in layout.lanes_for(1)] == [[0, 1]]
    assert [lane.members for lane in layout.lanes_for(3)] == [[0, 1], [2, 3]]


def test_weights_that_have_yet_to_travel_keep_a_short_job_at_home():
    here, there = parse_machines("4090/4090", network="1")
    cards = [here, dataclasses.replace(there, lacks=frozenset(range(40)))]
    assert planner.choose(work(81, 5), cards, AUTO).layout.members == [0]
    assert planner.choose(work(81, 5, 30), cards, AUTO).layout.members == [0, 1]


machine = st.lists(st.sampled_from(["3060", "3090", "4090"]), min_size=1, max_size=3).map(",".join)


@settings(max_examples=10)
@given(
    st.lists(machine, min_size=2, max_size=3),
    st.sampled_from(["0.1", "1", "10"]),
    st.sampled_from([81, 241]),
    st.sampled_from([1, 5]),
)
def test_other_machines_never_make_a_plan_slower_and_each_is_explained(machines, network, frames, cfg):
    job, cards = work(frames, cfg, 2), parse_machines("/".join(machines), network=network)
    found = planner.choose(job, cards, AUTO)
    assert found.seconds <= best(job, machines[0]).seconds * 1.001
    assert len(found.reasons) == len(machines) - 1
    assert network == "10" or "3060" in machines[0] or not spans.ranks_span_machines(cards, found.layout)


@pytest.mark.parametrize("network", ["2.5", "2,5", " 2.5 Gbit/s", "2500M", "2.5GbE"])
def test_plan_takes_a_networks_speed(capsys, network):
    assert main(["plan", "--cards", "4090 / 4090", "--network", network, "--frames", "241"]) == 0
    assert "The machine pc2 (2.4 Gbit/s, 0.5 ms) holds some of the layers" in capsys.readouterr().out


@pytest.mark.parametrize("options", [["--network", "0"], ["--network", "fast"], ["--cards", "4090/"]])
def test_plan_refuses_a_bad_network(capsys, options):
    assert main(["plan", *options]) == 1
    assert options[0] in capsys.readouterr().err
