"""A pattern that is slower than dense attention on a card is not used, unless the job began with it."""

import pytest
import torch

from sparsp_core.attention.autotune import Timing
from sparsp_core.engine.fallback import PatternTimings
from tests.host.faults import cancelled
from tests.host.kit import blocks, empty, error, job, node, ours, pool, pooled, stock

pytestmark = pytest.mark.usefixtures("journals")


@pytest.fixture
def timed(monkeypatch):
    """Call it with the sparse call's time over the dense call's."""
    from sparsp_core.engine import measure

    def set_ratio(ratio):
        def time_pattern(_, workers, *__):
            timings = dict.fromkeys(workers, Timing(1e9, ratio))
            note = "It is slower." if ratio > 1 else None
            return PatternTimings(
                kernels=dict.fromkeys(workers, "portable"), dense=ratio > 1, note=note, timings=timings
            )

        monkeypatch.setattr(measure, "time_pattern", time_pattern)

    return set_ratio


@pytest.fixture
def sparse():
    return node("SparSPAttention", pattern="sol", dense_steps=0.0, dense_layers=0)


def test_a_losing_pattern_gives_stocks_video_and_a_note_and_the_planner_knows_a_winning_ones_time(small, timed, sparse):
    from sparsp_core.ui import progress

    inputs, estimates = job(small, empty(5, 20, 24), steps=2, cfg=1.0), []
    timed(2)
    lost = ours(inputs, attention=sparse)
    assert (lost.report["settings"]["attention"], lost.report["notes"]) == ({"pattern": "dense"}, ["It is slower."])
    assert error(pooled(inputs, pool=pool(2), attention=sparse), stock(inputs)) < 1e-4
    assert progress.runs[""].state["report"]["notes"] == ["It is slower."]
    assert error(lost.samples, stock(inputs)) < 1e-4
    for ratio in (0.9, 0.1):
        timed(ratio)
        won = ours(inputs, attention=sparse)
        estimates.append(won.report["simulated_seconds"])
        assert error(won.samples, lost.samples) > 1e-3
    assert lost.report["simulated_seconds"] > estimates[0] > 2 * estimates[1]


@pytest.mark.parametrize(("first", "then"), [(2, 0.5), (0.5, 2)])
def test_a_resumed_run_keeps_the_choice_that_it_began_with(small, timed, sparse, first, then):
    inputs = job(small, empty(9, 20, 24), steps=2, cfg=1.0, attention=sparse, blocks=blocks("chain", 3, 1))
    timed(first)
    whole = ours(inputs)
    cancelled(inputs, "RunModelCall", 4)
    timed(then)
    resumed = ours(inputs)
    assert resumed.report["resumed_blocks"] > 0
    assert resumed.report["settings"] == whole.report["settings"]
    assert error(resumed.samples, whole.samples) < 1e-5 < error(ours(inputs).samples, whole.samples)


def test_a_worker_races_against_comfyuis_own_attention():
    from sparsp_core.worker.dense_attention import DenseAttention
    from sparsp_core.worker.model_service import ModelService

    service = object.__new__(ModelService)
    service._dense = DenseAttention()
    q, k, v = torch.randn(3, 2, 9, 16)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    assert error(service.dense_attention()(q, k, v, None), expected) < 1e-5
    assert service.dense_name() == "ComfyUI's attention_pytorch"
