"""Block Sparse Attention on MiniMax H3 is split by heads, and gives stock's result."""

import pytest

from sparsp_core.errors import InputError
from sparsp_core.planner import cost
from sparsp_core.planner.micro_batches import MicroBatching
from tests.host.kit import error, node, ours, pool, pooled, stock
from tests.host.newer_host import imitations
from tests.host.test_carrying import outcome, pack, patched, shown  # noqa: F401
from tests.host.test_newer_hosts import changed
from tests.host.with_sound import case

pytestmark = pytest.mark.newer


@pytest.fixture(scope="module", autouse=True)
def newer_h3(comfy_base):
    with changed(imitations.h3_takes_an_attention):
        yield


def sparse(**settings):
    inputs = case("minimax", 12, steps=4)
    return inputs | {"model": patched("h3_block_sparse", inputs["model"], **settings)}


def miss(got, expected):
    return max(map(error, got.unbind(), expected.unbind()))


@pytest.mark.parametrize("vsa", [False, True])
def test_it_equals_stock_with_every_worker_busy(vsa, monkeypatch):
    inputs = sparse(vsa=vsa, least=60)  # which a rank's tokens alone would not reach
    expected = stock(inputs)
    assert miss(stock(sparse(vsa=vsa, least=999)), expected) > 1e-2
    assert miss(pooled(inputs, pool=pool(2, 1)), expected) < 1e-4
    assert "report" in shown()
    for batching in None, MicroBatching(2, heads=1):
        monkeypatch.setattr(cost, "best_micro_batching", lambda *_, batching=batching: batching)
        assert miss(pooled(inputs, pool=pool(1, 2)), expected) < 1e-4
        assert outcome(shown()) == "split"
        assert shown()["report"]["workers"][0]["micro_batches"] == (2 if batching else 1)
    assert miss(ours(inputs, pool=pool(1, 2)).samples, expected) < 1e-4


def test_a_long_video_is_the_same_on_ranks_as_on_stages():
    inputs = case("minimax", 27, steps=3, cfg=1.0, blocks=node("SparSPBlocks", block_latents=10, context_latents=7))
    inputs["model"] = patched("h3_block_sparse", inputs["model"])
    long = ours(inputs, pool=pool(1, 2))
    assert long.report["blocks"] > 1
    assert miss(long.samples, ours(inputs, pool=pool(2)).samples) < 1e-4


def test_one_whose_heads_depend_on_each_other_runs_as_stock():
    inputs = sparse(across_heads=True)
    assert miss(pooled(inputs, pool=pool(1, 2)), stock(inputs)) < 1e-4
    assert "cannot be divided by heads" in shown()["text"]


def test_it_is_refused_beside_a_pattern_of_ours():
    with pytest.raises(InputError, match="Keep one of the two"):
        pooled(sparse(), pool=pool(1, 2), attention=node("SparSPAttention", pattern="sol"))
