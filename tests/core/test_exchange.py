"""Attention across real processes against the plain definitions, and the bytes that it moves."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsp_core.attention.exchanges.call import sdpa
from sparsp_core.attention.kernels.choice import KernelChoice
from sparsp_core.attention.patterns import Pattern, Radial, Sol, Sparge
from sparsp_core.attention.routing import Lookahead, Spread
from sparsp_core.attention.settings import Attention
from sparsp_core.attention.tiles import Grid
from sparsp_core.engine.fallback import PatternTimings, time_pattern
from sparsp_core.planner import cost
from sparsp_core.pool.requests import Begin
from testkit.attention_service import Attend, even_spread, model_call_for
from tests.core import definitions
from tests.core.threads import Threads

PATTERNS = [Pattern(), Radial(0.2, True), Sparge(0.3, 0.4), Sol(0.5)]


def tensors(heads, tokens, seed=0):
    """Runs of tokens are alike, as in a video, so that the dynamic patterns have something to choose."""
    generator = torch.Generator().manual_seed(seed)
    smooth = torch.randn(3, heads, tokens // 256 + 1, 16, generator=generator).repeat_interleave(256, 2)[:, :, :tokens]
    return smooth + 0.7 * torch.randn(3, heads, tokens, 16, generator=generator)


def attend(workers, spread, exchange, qkv, **more):
    workers.call(workers.everyone, Begin())
    return workers.call(range(spread.ranks), Attend(model_call_for(spread, exchange, **more), qkv))[0]


@pytest.mark.parametrize("exchange", ["routed", "ulysses"])
@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.name)
@settings(max_examples=8)
@given(
    grid=st.tuples(st.integers(1, 9), st.integers(1, 13), st.integers(1, 11)), ranks=st.integers(1, 5), data=st.data()
)
def test_any_placement_equals_the_definition(workers, pattern, exchange, grid, ranks, data):
    tiles, random = len(pattern.query_tiles(Grid(*grid))), data.draw(st.randoms(use_true_random=True))
    busy = random.sample(range(ranks), random.randint(1, ranks))  # the others have nothing to do
    spread, qkv = (
        Spread(Grid(*grid), pattern, ranks, tuple(random.choices(busy, k=tiles))),
        tensors(3, Grid(*grid).tokens),
    )
    torch.testing.assert_close(
        attend(workers, spread, exchange, qkv), definitions.attention(pattern, grid, *qkv), atol=2e-5, rtol=1e-4
    )


@pytest.mark.parametrize("exchange", ["routed", "ulysses"])
@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.name)
def test_cached_keys_make_a_rectangular_mask(workers, pattern, exchange):
    grid, area = (7, 10, 15), 150
    earlier, qkv, spread = tensors(2, 1050, 1), tensors(2, 1050), even_spread(Grid(*grid), pattern, 3)
    attend(workers, spread, exchange, earlier, keep=("next", 2, 3))
    ahead = Spread(spread.grid, pattern, 3, spread.owners, Lookahead(spread.grid, spread.owners, 2, 3))
    got = attend(workers, ahead, exchange, qkv, use=("next", True))
    order = definitions.morton(grid) if pattern.name == "sol" else torch.arange(1050)
    tiles = [
        tile[(tile >= 2 * area) & (tile < 5 * area)] for tile in order.split(128 if pattern.name == "radial" else 64)
    ]
    k, v = torch.cat([qkv[1:], earlier[1:, :, 2 * area : 5 * area]], 2)
    expected = definitions.attention(pattern, grid, qkv[0], k, v, [tile + 5 * area for tile in tiles if len(tile)])
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.name)
def test_each_rank_receives_exactly_the_keys_that_its_queries_need(workers, pattern):
    grid, qkv = (16, 10, 13), tensors(2, 2080)
    spread = even_spread(Grid(*grid), pattern, 4)
    attend(workers, spread, "routed", qkv)
    allowed, tiles = definitions.choose(pattern, grid, *qkv)[0], pattern.query_tiles(spread.grid)
    owner = torch.empty(2080, dtype=torch.long).index_put_([tiles.tokens], tiles.per_token(torch.tensor(spread.owners)))
    received = [workers.meters[rank]["kv_bytes"] for rank in range(4)]
    assert received == [2 * 16 * 4 * int(allowed[:, owner == r][:, :, owner != r].any(1).sum()) for r in range(4)]
    ring = sum(workers.meters[rank]["ring_bytes"] for rank in range(4))
    assert ring == 3 * qkv[1:].nbytes
    assert (sum(received) < ring) == (pattern.name != "dense")


@pytest.mark.parametrize("exchange", ["routed", "ulysses"])
@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.name)
def test_heads_that_travel_in_groups_give_the_same(pattern, exchange, monkeypatch):
    monkeypatch.setattr(cost, "QUERIES_PER_GROUP", 1100)  # groups of two heads for ulysses, and four for routed
    monkeypatch.setattr(cost, "PAIRS_PER_GROUP", 1)
    grid, qkv, bias = (7, 10, 15), tensors(7, 1060), torch.linspace(-2, 2, 10)
    threads = Threads([KernelChoice("portable", "", "")] * 3, torch.device("cpu"))

    def work(start):
        rank = start()
        return rank.routing.tokens, rank.attend(rank.cut(qkv, 2, 10).unbind(), 0, sdpa, 10, bias)[:, 10:]

    expected = definitions.attention(pattern, grid, *qkv[:, :, 10:], shared=(*qkv[1:, :, :10], bias))
    for tokens, out in threads.run(model_call_for(even_spread(Grid(*grid), pattern, 3), exchange), work):
        torch.testing.assert_close(out, expected[:, tokens], atol=2e-5, rtol=1e-4)
    assert threads.sent["kv"] + threads.sent["qkv"] > 6


def test_cpu_workers_honour_the_pattern_untimed(workers):
    verdict = time_pattern(workers, [1, 3], Attention(pattern=Sol(1.0)), Grid(2, 3, 4), 2, 16, torch.float32)
    assert verdict == PatternTimings(kernels={1: "portable", 3: "portable"})
