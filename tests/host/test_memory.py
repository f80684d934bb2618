"""Layouts, memory caps and unequal workers."""

import dataclasses
import sys
from pathlib import Path

import psutil
import pytest

from sparsp_core.planner import planner
from sparsp_core.planner.work import RATES
from sparsp_core.pool.devices import Device
from sparsp_core.pool.startup import Started
from sparsp_core.weights import ram
from testkit import random_models
from testkit.measures import peak_during
from tests import forks
from tests.host.faults import before
from tests.host.kit import (
    blocks,
    devices,
    empty,
    error,
    job,
    load,
    load_wan,
    node,
    ours,
    pool,
    pooled,
    stock,
    with_lora,
)


@pytest.fixture
def change_cards(monkeypatch):
    measured = Started.cards

    def change(how):
        def cards(self, reserve=0):
            found = measured(self, reserve)
            return [dataclasses.replace(found[0], **how(worker, found[0])) for worker in range(len(found))]

        monkeypatch.setattr(Started, "cards", cards)

    return change


def test_a_worker_maps_only_its_own_layers():
    model = load_wan("deep_and_thin", heads=2, layers=12)
    shares = [worker["weight_bytes"] / model.model_size() for worker in ours(job(model, empty(3))).report["workers"]]
    assert all(0.5 < share < 0.65 for share in shares)


def test_a_model_that_ram_cannot_hold_is_refused_before_it_is_loaded_and_others_make_way(small, monkeypatch):
    ours(job(small, empty(3)))
    inputs = job(load_wan("large_for_ram", heads=2, layers=2), empty(3))
    monkeypatch.setattr(ram, "free_bytes", lambda: (10**6, 2 * 10**6))
    with (
        before("LoadModel", 1, lambda *_: pytest.fail("it was loaded")),
        pytest.raises(planner.NoRoomError, match=r"needs 0\.0 GB of RAM.*fp8 or GGUF"),
    ):
        ours(inputs)
    monkeypatch.setattr(ram, "free_bytes", lambda: (10**6, 10**12))
    assert "the system may swap" in ours(inputs).report["notes"][0]
    assert ours(job(small, empty(3))).report["traffic"]["weight_bytes"] > 0


def test_a_job_that_cannot_fit_is_refused_with_the_sizes(small, change_cards):
    change_cards(lambda *_: {"memory": 10**5})
    with pytest.raises(planner.NoRoomError, match=r"needs at least 0\.\d+ GB on c.*0\.00 GB free.*block_latents"):
        ours(job(small, empty(3)))


def test_a_run_takes_the_hosts_models_off_its_device(small):
    import comfy.model_management as memory

    inputs = job(small, empty(3))
    stock(inputs)
    assert small in [entry.model for entry in memory.current_loaded_models]
    ours(inputs)
    assert small not in [entry.model for entry in memory.current_loaded_models]


@pytest.mark.parametrize(
    "sample", [lambda inputs, pool: ours(inputs, pool=pool).samples, pooled], ids=["ours", "stock"]
)
def test_a_card_without_bf16_is_left_out_of_a_job_in_bf16(small, change_cards, sample):
    from sparsp_core.ui import progress

    change_cards(lambda worker, card: {"bf16": worker == 0})
    inputs = job(node("ModelComputeDtype", model=small, dtype="bf16"), empty(9, 14, 18), steps=1, cfg=1.0)
    got, report = sample(inputs, pool=node("SparSPPool", devices=devices(2))), progress.runs[""].state["report"]
    assert (report["settings"]["dtype"], len(report["workers"])) == ("bfloat16", 1)
    assert "(worker 1) is left out, because it has no bf16" in report["notes"][0]
    assert error(got, stock(inputs)) < 1e-4


def slowed(factor):
    return lambda worker, card: {rate: getattr(card, rate) / (factor if worker else 1) for rate in RATES}


def test_a_worker_at_half_speed_gets_half_the_layers_or_tokens(change_cards):
    inputs = job(load_wan("six", heads=1, layers=6), empty(9))
    change_cards(slowed(2))
    as_stages, as_ranks = ours(inputs, pool=pool(2)), ours(inputs, pool=pool(1, 2))
    assert as_stages.report["layout"]["layers"] == [4, 2]
    assert as_ranks.report["layout"]["token_shares"] == [0.667, 0.333]
    assert max(error(got.samples, stock(inputs)) for got in (as_stages, as_ranks)) < 1e-4


def test_a_run_that_kept_the_workers_unevenly_busy_has_them_measured_again(monkeypatch, change_cards):
    from sparsp_core.engine import pools

    inputs = job(load_wan("six", heads=1, layers=6), empty(9, 14, 18), pool=pool(2))
    change_cards(slowed(5))  # which is untrue, so the first stage has five times the work
    ours(inputs)
    for handle in pools.warm_pools():
        monkeypatch.setattr(handle.started.speeds, "_patience", [0])
    measured = []
    with before("MeasureSpeeds", 1, lambda *_: measured.append(True)):
        assert ours(inputs).report["layout"]["layers"] == [5, 1]
    assert measured


def test_a_stock_samplers_branches_take_a_worker_each(small, change_cards):
    from sparsp_core.ui import progress

    change_cards(lambda *_: {})
    inputs = job(small, empty(9, 14, 18))
    assert error(pooled(inputs, pool=node("SparSPPool", devices=devices(2))), stock(inputs)) < 1e-4
    report = progress.runs[""].state["report"]
    assert (report["layout"]["lanes"], report["traffic"]["kv_bytes"]) == (2, 0)


def test_auto_leaves_out_a_card_that_would_slow_the_job(small, change_cards, monkeypatch):
    from sparsp_core.engine import pools

    monkeypatch.setattr(pools, "find_devices", lambda _: (Device(), Device()))
    change_cards(slowed(1000))
    report = ours(job(small, empty(9)), pool=None).report
    assert len(report["workers"]) == 1
    assert "(worker 1) is left out" in report["notes"][0]


@pytest.mark.parametrize("pattern", ["dense", "radial", "sparge"])
def test_lanes_give_the_video_of_whole_ranks_with_less_traffic(wan, monkeypatch, pattern):
    """The second expert has no guidance, so the lanes join for its steps."""
    attention = node("SparSPAttention", pattern=pattern, dense_steps=0.0, sparge_keep=1.0)
    inputs = job(wan, empty(5, 20, 24), steps=4, low_noise_model=wan, low_noise_cfg=1.0, attention=attention)
    whole = ours(inputs, pool=pool(1, 4, exchange="routed"))
    monkeypatch.setattr(planner, "_with_lanes", lambda _, __, layout, ___: [dataclasses.replace(layout, lanes=2)])
    parted = ours(inputs, pool=pool(1, 4, exchange="routed"))
    assert error(parted.samples, whole.samples) < 1e-4
    assert parted.report["traffic"]["ring_bytes"] * 9 == whole.report["traffic"]["ring_bytes"] * 5


def _proportional_size():
    rollups = [Path(f"/proc/{p.pid}/smaps_rollup").read_text() for p in (psutil.Process(), *forks.workers_of())]
    return sum(1024 * int(text.partition("\nPss:")[2].split()[0]) for text in rollups)


@pytest.mark.real_card
def test_four_ranks_add_one_copy_of_the_model_to_the_machines_ram(monkeypatch):
    """Measured where the system can say how much of a shared page is whose, which is on Linux."""
    from sparsp_core.engine import pools

    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # or CPU workers keep what merging has freed
    pools.close_idle()
    weights = random_models.wan(heads=4, layers=40, ffn_dim=2048)
    warming, model = (with_lora(load(name, weights), weights, 1) for name in ("warming", "measured"))
    inputs = job(warming, empty(4, 4, 4), steps=1, cfg=1.0, pool=pool(1, 4))
    ours(inputs)
    if sys.platform == "linux":
        before = _proportional_size()
        peak, _ = peak_during(lambda: ours(inputs, model=model), _proportional_size, 0.1)
        assert 0.9 < (peak - before) / model.model_size() < 1.2


@pytest.mark.parametrize(
    ("transport", "counts"),
    [("shared", range(1, 9)), pytest.param("distributed", (1, 3, 8), marks=pytest.mark.real_card)],
)
def test_one_seed_gives_one_video_on_one_to_eight_workers(monkeypatch, transport, counts):
    inputs = job(load_wan("eight", heads=3, layers=8), empty(9, 14, 18), steps=2, cfg=1.0)
    inputs |= {"blocks": blocks("paper", 3, 3, lookahead_latents=2)}
    inputs |= {"attention": node("SparSPAttention", dense_steps=0.0, dense_layers=4)}
    results = []
    for stages, ranks in [(s, r) for s in range(1, 9) for r in range(1, 9) if s * r in counts]:
        grid = tuple(tuple(range(stage * ranks, (stage + 1) * ranks)) for stage in range(stages))
        monkeypatch.setattr(planner, "_layouts", lambda work, cards, _, grid=grid: planner._arrange(work, cards, grid))
        for exchange in ("routed", "ulysses")[:ranks]:
            got = ours(inputs, pool=pool(8, exchange=exchange, transport=transport))
            layout = got.report["layout"]
            assert (layout["stages"], layout["ranks"], layout["transport"]) == (stages, ranks, transport)
            results.append(got.samples)
    assert max(error(samples, results[0]) for samples in results) < 1e-4
