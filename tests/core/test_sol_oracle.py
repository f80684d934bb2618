"""sol by comfy-kitchen's kernel. Its eager version is the oracle for our definition, and stands in for the card's."""

import dataclasses
import functools
import random

import pytest
import torch

from sparsp_core.attention.exchanges.call import sdpa
from sparsp_core.attention.kernels import choice, kitchen
from sparsp_core.attention.kernels.checks import check_sol
from sparsp_core.attention.patterns import Sol
from sparsp_core.attention.routing import Lookahead
from sparsp_core.attention.tiles import Grid
from sparsp_core.planner import cost
from testkit.attention_service import even_spread, model_call_for
from tests.core import definitions
from tests.core.test_exchange import tensors
from tests.core.threads import Threads

CPU, SOL = torch.device("cpu"), Sol(1.0)
PORTABLE = choice.KernelChoice("portable", "", "")


@pytest.fixture(params=["sol_attn", "sol_attn_whole", pytest.param("installed", marks=pytest.mark.newer)])
def sol_attn(request):
    if request.param == "installed":
        return pytest.importorskip("comfy_kitchen").sol_attn
    return getattr(definitions, request.param)


def wide(tokens, seed=0):
    """comfy-kitchen takes heads of 128. Keys lie far from zero, as a model's do."""
    qkv = tensors(2, tokens, seed).repeat(1, 1, 1, 8) / 2
    qkv[1] += torch.linspace(-1, 1, 128)
    return qkv


@pytest.mark.parametrize("grid", [(4, 16, 16), (5, 11, 13)])
def test_sol_equals_comfy_kitchens(sol_attn, grid):
    order = definitions.morton(grid)
    qkv = wide(len(order))
    expected = sol_attn(*(x[:, order].transpose(0, 1)[None] for x in qkv), tau=1.0)[0].transpose(0, 1)
    torch.testing.assert_close(definitions.attention(SOL, grid, *qkv)[:, order], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("exchange", "uses", "scattered"),
    [("routed", "k", False), ("routed", "kkk", False), ("routed", "k-k", True), ("ulysses", "k-k", True)],
)
@pytest.mark.parametrize(("text", "cached"), [(0, False), (70, False), (0, True), (5, True)])
def test_the_definition_holds_whichever_ranks_use_it(sol_attn, exchange, uses, scattered, text, cached, monkeypatch):
    monkeypatch.setattr(cost, "QUERIES_PER_GROUP", 1)
    monkeypatch.setattr(cost, "PAIRS_PER_GROUP", 1)
    grid, area, calls = (7, 10, 15), 150, []

    @functools.wraps(sol_attn)
    def watched(*args, **options):
        calls.append(options)
        return sol_attn(*args, **options)

    chosen = dataclasses.replace(PORTABLE, sol=kitchen.KitchenSol(watched))
    threads = Threads([chosen if use == "k" else PORTABLE for use in uses], CPU)
    spread = even_spread(Grid(*grid), SOL, len(uses))
    if scattered:
        spread = dataclasses.replace(spread, owners=tuple(random.Random(0).choices(range(3), k=len(spread.owners))))
    bias = torch.linspace(-2, 2, text).index_fill(0, torch.arange(text)[1::3], -torch.inf)

    def attend(job, qkv):
        def work(start):
            rank = start()
            return rank.routing.tokens, rank.attend(rank.cut(qkv, 2, text).unbind(), 0, sdpa, text, bias)[:, text:]

        tokens, outs = zip(*threads.run(job, work), strict=True)
        return torch.cat(outs, 1)[:, torch.cat(tokens).argsort()]

    qkv, more, tiles = wide(text + 1050), {}, []
    qkv[1, :, :text] *= 3  # if these counted towards the threshold, it would move
    q, k, v = qkv[:, :, text:]
    if cached:
        earlier = wide(text + 1050, 1)
        attend(model_call_for(spread, exchange, keep=("next", 2, 3)), earlier)
        spread = dataclasses.replace(spread, ahead=Lookahead(spread.grid, spread.owners, 2, 3))
        tiles = [t[(t >= 2 * area) & (t < 5 * area)] + 5 * area for t in definitions.morton(grid).split(64)]
        k, v = torch.cat([qkv[1:, :, text:], earlier[1:, :, text + 2 * area : text + 5 * area]], 2)
        more = {"use": ("next", True)}
    shared = (*qkv[1:, :, :text], bias)
    expected = definitions.attention(SOL, grid, q, k, v, [tile for tile in tiles if len(tile)], shared)
    torch.testing.assert_close(attend(model_call_for(spread, exchange, **more), qkv), expected, atol=1e-4, rtol=1e-4)
    assert calls
    if uses == "kkk" and not cached and sol_attn is definitions.sol_attn:
        assert len({options.get("q_offset", 0) for options in calls}) == 3


@pytest.mark.parametrize("ignored", [None, "block_len", "key_bias", "sink_blocks", "q_offset", "tau"])
def test_the_check_on_a_card_allows_int8_and_nothing_worse(ignored):
    def int8(x):
        step = x.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
        return (x / step).round() * step

    def kernel(q, k, v, q_offset=0, **options):
        options |= {"q_offset": q_offset}
        options.pop(ignored, None)
        return definitions.sol_attn(*(int8(x.float()) for x in (q, k, v)), **{"tau": 0.0, **options}).to(q.dtype)

    fault = choice.fault_of(lambda: check_sol(kitchen.KitchenSol(kernel), CPU, torch.bfloat16, 128))
    assert (fault is None) == (ignored is None)


@pytest.mark.newer
def test_the_eager_version_passes_the_check_but_is_never_chosen():
    check_sol(kitchen.KitchenSol(pytest.importorskip("comfy_kitchen").sol_attn), CPU, torch.float16, 128)
    assert "no compiled sol_attn" in choice.for_sol(CPU, torch.float16, 128)
