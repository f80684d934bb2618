"""Layouts, memory caps and unequal workers."""

import dataclasses

import pytest

from sparsp_core.plan import planner
from sparsp_core.plan.work import RATES
from sparsp_core.pool.speeds import Speeds
from sparsp_core.pool.startup import Started
from tests.host.kit import blocks, empty, error, job, load_wan, node, ours, pool, pooled, stock


@pytest.fixture
def change_cards(monkeypatch):
    measured = Started.cards

    def change(how):
        def cards(self, reserve=0):
            found = measured(self, reserve)
            return [dataclasses.replace(found[0], **how(worker, found[0])) for worker in range(len(found))]

        monkeypatch.setattr(Started, "cards", cards)

    return change


@pytest.fixture
def cap(change_cards, monkeypatch):
    """Leave each worker this much room for weights."""
    monkeypatch.setattr(planner, "working_bytes", lambda *_: 0)
    return lambda room: change_cards(lambda *_: {"memory": room})


def weights_held(result):
    return [worker["weight_bytes"] for worker in result.report["workers"]]


def test_a_worker_holds_only_its_layers_and_offloads_what_does_not_fit(cap):
    inputs = job(model := load_wan("deep_and_thin", heads=2, layers=12), empty(3))
    size = model.model_size()
    cap(int(0.7 * size))
    assert all(0.5 * size < held < 0.65 * size for held in weights_held(ours(inputs)))
    cap(size // 4)
    offloaded = ours(inputs)
    assert max(weights_held(offloaded)) <= size // 4
    assert error(offloaded.samples, stock(inputs)) < 1e-4


def test_experts_that_do_not_fit_together_take_turns_by_groups_of_windows(small, cap):
    inputs = job(small, empty(50, 2, 2), steps=4, low_noise_model=load_wan("small_low", heads=1, layers=2, seed=1))
    roomy = ours(inputs, blocks=blocks("blend", 2, 1))
    cap(small.model_size())
    tight = ours(inputs, blocks=blocks("blend", 2, 1))
    assert error(tight.samples, roomy.samples) < 1e-6
    assert max(worker["uploads"] for worker in roomy.report["workers"]) == 0
    assert all(2 <= worker["uploads"] <= 10 for worker in tight.report["workers"])  # for 25 windows


def test_a_job_that_cannot_fit_is_refused_with_the_sizes(small, change_cards):
    change_cards(lambda *_: {"memory": 10**7})
    with pytest.raises(planner.NoRoomError, match=r"needs 0\.\d+ GB on cpu.*0\.01 GB free.*block_latents"):
        ours(job(small, empty(3)))


def test_idle_workers_give_way_to_the_host_and_come_back_without_resending(small):
    import comfy.model_management as memory

    inputs = job(small, empty(3))
    stock(inputs)
    first = ours(inputs)
    assert small not in [entry.model for entry in memory.current_loaded_models]
    memory.free_memory(1e15, memory.get_torch_device())
    again = ours(inputs)
    assert [worker["uploads"] for worker in again.report["workers"]] == [1, 1]
    assert (again.report["traffic"]["weight_bytes"], error(again.samples, first.samples)) == (0, 0)


def test_a_card_without_bf16_makes_the_whole_job_avoid_it(small, change_cards):
    change_cards(lambda worker, _: {"bf16": worker == 0})
    got = ours(job(node("ModelComputeDtype", model=small, dtype="bf16"), empty(2)))
    assert got.report["settings"]["dtype"] == "float16"
    assert error(got.samples, stock(job(small, empty(2)))) < 1e-2


def slowed(factor):
    return lambda worker, card: {rate: getattr(card, rate) / (factor if worker else 1) for rate in RATES}


def test_a_worker_at_half_speed_gets_half_the_layers_or_tokens(change_cards):
    inputs = job(load_wan("six", heads=1, layers=6), empty(9))
    change_cards(slowed(2))
    as_stages, as_ranks = ours(inputs, pool=pool(2)), ours(inputs, pool=pool(1, 2))
    assert as_stages.report["layout"]["layers"] == [4, 2]
    assert as_ranks.report["layout"]["token_shares"] == [0.667, 0.333]
    assert max(error(got.samples, stock(inputs)) for got in (as_stages, as_ranks)) < 1e-4


def test_a_run_hands_its_workers_busy_times_to_the_review_of_their_speeds(small, monkeypatch):
    reviewed = []
    monkeypatch.setattr(Speeds, "review", lambda _, busy: reviewed.append(busy))
    report = ours(job(small, empty(3))).report
    assert reviewed == [[worker["compute_s"] for worker in report["workers"]]]


@pytest.mark.parametrize("pattern", ["dense", "radial", "sparge"])
def test_lanes_give_the_video_of_whole_ranks_with_less_traffic(wan, monkeypatch, pattern):
    """The second expert has no guidance, so the lanes join for its steps."""
    attention = node("SparSPAttention", pattern=pattern, dense_steps=0.0, sparge_keep=1.0)
    inputs = job(wan, empty(5, 20, 24), steps=4, low_noise_model=wan, low_noise_cfg=1.0, attention=attention)
    whole = ours(inputs, pool=pool(1, 4, exchange="routed"))
    monkeypatch.setattr(planner, "_with_lanes", lambda _, layout, __: [dataclasses.replace(layout, lanes=2)])
    parted = ours(inputs, pool=pool(1, 4, exchange="routed"))
    assert error(parted.samples, whole.samples) < 1e-4
    assert parted.report["traffic"]["ring_bytes"] * 9 == whole.report["traffic"]["ring_bytes"] * 5


def test_a_stock_samplers_branches_take_a_worker_each(small, change_cards):
    from sparsp_core.host.ui import live

    change_cards(lambda *_: {})
    inputs = job(small, empty(9, 14, 18))
    assert error(pooled(inputs, pool=node("SparSPPool", devices="cpu,cpu")), stock(inputs)) < 1e-4
    report = live.runs[""].state["report"]
    assert (report["layout"]["lanes"], report["traffic"]["kv_bytes"]) == (2, 0)


def test_auto_leaves_out_a_card_that_would_slow_the_job(small, change_cards, monkeypatch):
    from sparsp_core.host.engine import pools
    from sparsp_core.pool.devices import Device

    monkeypatch.setattr(pools, "find_devices", lambda _: (Device(), Device()))
    change_cards(slowed(1000))
    report = ours(job(small, empty(9)), pool=None).report
    assert len(report["workers"]) == 1
    assert "(worker 1) is left out" in report["notes"][0]


@pytest.mark.parametrize("transport", ["shared", "distributed"])
def test_one_seed_gives_one_video_on_one_to_eight_workers(monkeypatch, transport):
    inputs = job(load_wan("eight", heads=3, layers=8), empty(9, 14, 18), steps=2, cfg=1.0)
    inputs |= {"blocks": blocks("paper", 3, 3, lookahead_latents=2)}
    inputs |= {"attention": node("SparSPAttention", dense_steps=0.0, dense_layers=4)}
    results = []
    for stages, ranks in [(s, r) for s in range(1, 9) for r in range(1, 8 // s + 1)]:
        chosen = list(range(stages * ranks))
        monkeypatch.setattr(
            planner, "_layouts", lambda work, cards, _, c=chosen, s=stages: planner._arrange(work, cards, c, s)
        )
        for exchange in ("routed", "ulysses")[:ranks]:
            got = ours(inputs, pool=pool(8, exchange=exchange, transport=transport))
            layout = got.report["layout"]
            assert (layout["stages"], layout["ranks"], layout["transport"]) == (stages, ranks, transport)
            results.append(got.samples)
    assert max(error(samples, results[0]) for samples in results) < 1e-4
