"""Attention on a card. These need only torch, and use Triton and comfy-kitchen where they are installed."""

import contextlib
import functools

import pytest
import torch

from sparsp_core.attention.autotune import TOLERANCE
from sparsp_core.attention.exchanges.call import sdpa
from sparsp_core.attention.kernels import choice, dense, kitchen
from sparsp_core.attention.kernels.checks import check_kernel, check_sol, random_qkv
from sparsp_core.attention.kernels.portable import gathered
from sparsp_core.attention.patterns import Sol
from sparsp_core.attention.settings import Attention
from sparsp_core.attention.tiles import Grid
from sparsp_core.engine.fallback import CLEAR_LOSS, time_pattern
from sparsp_core.pool import devices, startup
from sparsp_core.pool.requests import ChooseKernel
from testkit.attention_service import SERVICE, even_spread, model_call_for
from tests.core import definitions, triton_cases
from tests.core.test_exchange import PATTERNS
from tests.core.threads import Threads

pytestmark = pytest.mark.gpu
CARD, HALVES = torch.device("cuda", 0), [torch.float16, torch.bfloat16]
GRID, TEXT, WAN_480P = (16, 10, 13), 70, ((21, 30, 52), 12)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_the_portable_kernel(dtype):
    check_kernel(gathered, CARD, dtype, 128)


@pytest.mark.real_card
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("width", [64, 128])
def test_each_shape_of_the_triton_kernel(dtype, width):
    pytest.importorskip("triton")
    for kernel in choice.triton_kernels(CARD, width, (128, 128)).values():
        check_kernel(kernel, CARD, dtype, width)
        if width == 64:
            triton_cases.check_extremes(kernel, CARD, dtype, TOLERANCE[dtype])
    assert choice.for_tiles(CARD, dtype, width, (128, 128)).name == "triton"


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("queries", "keys"), [(300, 5000), (5000, 77), (1, 1)])
def test_dense_attention_with_its_log_sum_exp(dtype, queries, keys):
    q, k, v = random_qkv(5000, 3, 128, CARD, dtype)
    q, k, v = q[:, :queries], k[:, :keys], v[:, :keys]
    out, lse = dense.attend_fast(q, k, v)
    scores = q.double() @ k.double().mT / 128**0.5
    expected = scores.softmax(2) @ v.double(), scores.logsumexp(2)
    torch.testing.assert_close((out, lse), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype], check_dtype=False)
    assert "wrong" not in dense.choose_operator(CARD, dtype, 128)[1]


def compiled_sol():
    if not getattr(pytest.importorskip("comfy_kitchen"), "sol_attn_is_available", lambda _: False)(CARD):
        pytest.skip("needs comfy-kitchen's compiled sol_attn")
    return kitchen.installed(CARD)


@pytest.mark.real_card
@pytest.mark.parametrize("dtype", HALVES)
def test_comfy_kitchens_kernel(dtype):
    check_sol(compiled_sol(), CARD, dtype, 128)
    assert choice.choose(CARD, dtype, 128, Sol(1.0)).name == "comfy-kitchen"


@pytest.fixture(
    params=[*PATTERNS, pytest.param(None, marks=pytest.mark.real_card)],
    ids=lambda pattern: pattern.name if pattern else "comfy-kitchen",
)
def fast(request):
    """A pattern, and the card's fastest kernel for it."""
    if request.param is None:
        return Sol(1.0), choice.KernelChoice("comfy-kitchen", "", "", sol=compiled_sol())
    return request.param, choice.for_tiles(CARD, torch.float16, 128, (64, 64))


def attend(qkv, start):
    rank = start()
    return rank.routing.tokens, rank.attend(rank.cut(qkv, 2, TEXT).unbind(), 0, sdpa, TEXT)[:, TEXT:]


@pytest.mark.parametrize(("ranks", "exchange"), [(1, "routed"), (3, "routed"), (3, "ulysses")])
def test_a_whole_call_with_a_fast_kernel_equals_the_definition(fast, ranks, exchange):
    (pattern, chosen), qkv = fast, random_qkv(TEXT + 2080, 5, 128, CARD, torch.float16)
    dense.choose_operator(CARD, torch.float16, 128)
    job, exact = model_call_for(even_spread(Grid(*GRID), pattern, ranks), exchange), qkv.cpu().float()
    expected = definitions.attention(pattern, GRID, *exact[:, :, TEXT:], shared=(*exact[1:, :, :TEXT], 0))
    for tokens, out in Threads([chosen] * ranks, CARD).run(job, functools.partial(attend, qkv)):
        own = expected[:, tokens.cpu()]
        assert (out.cpu() - own).norm() / own.norm() < (0.1 if chosen.sol else 0.02)


@pytest.mark.real_card
def test_one_rank_never_waits_for_the_card(fast):
    pytest.importorskip("triton")
    (pattern, chosen), qkv = fast, random_qkv(TEXT + 2080, 5, 128, CARD, torch.float16)
    job, threads = model_call_for(even_spread(Grid(*GRID), pattern, 1), "routed"), Threads([chosen], CARD)
    first = threads.run(job, functools.partial(attend, qkv))
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = threads.run(job, functools.partial(attend, qkv))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(second, first)


def test_a_worker_times_each_pattern_against_dense_attention(pytestconfig):
    cards, (grid, heads) = devices.list_cards(None)[:1], (GRID, 1) if pytestconfig.getoption("cards") else WAN_480P
    with contextlib.closing(startup.start(cards, "shared", SERVICE, {}, lambda: None).pool) as pool:
        assert "For dense parts" in pool.call([0], ChooseKernel(torch.float16, 128))[0][1]
        for pattern in PATTERNS[1:]:
            query = pool, [0], Attention(pattern=pattern), Grid(*grid), heads, 128, torch.float16
            verdict = time_pattern(*query)
            assert verdict.dense == (verdict.timings[0].ratio > CLEAR_LOSS) == (verdict.note is not None)
            assert time_pattern(*query) == verdict
