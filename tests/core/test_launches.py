"""What a call of attention costs a card besides arithmetic: launches, waits and copies from the CPU.

Meta tensors stand for the card's, so the real sizes cost nothing and any look at a value shows.
"""

import collections
import dataclasses
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparsp_core.attention.kernels import triton_kernel
from sparsp_core.attention.kernels.choice import KernelChoice
from sparsp_core.attention.kernels.kitchen import KitchenSol
from sparsp_core.attention.kernels.shapes import Shape
from sparsp_core.attention.patterns import Dynamic, Pattern, Radial, Sol, Sparge
from sparsp_core.attention.routing import Lookahead
from sparsp_core.attention.tiles import Grid
from testkit.attention_service import even_spread, model_call_for
from tests.core.threads import Threads

CARD, GRID = torch.device("meta"), Grid(21, 30, 52)
aten = torch.ops.aten
_FREE = {aten.empty, aten.new_empty, aten.empty_like, aten._unsafe_view}
_WAITS = {aten.nonzero, aten._local_scalar_dense, aten.masked_select, aten.equal}


class Counting(TorchDispatchMode):
    """A launch is an operator that is neither a view nor an allocation. A value that is read comes back as ones."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kind, kwargs = operator.overloadpacket, kwargs or {}
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        by_mask = kind in (aten.index, aten.index_put_) and any(x.dtype == torch.bool for x in given[1:])
        if given and given[0].is_meta and (kind in _WAITS or by_mask or kwargs.get("device") == torch.device("cpu")):
            self.counts["waits"] += 1
            return torch.ones(given[0].shape, dtype=given[0].dtype)
        result = operator(*args, **kwargs)
        if any(x.is_meta for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            self.counts["uploads"] += kind is aten.lift_fresh or any(x.is_cpu and x.dim() for x in given)
            self.counts["launches"] += not operator.is_view and kind not in _FREE
        return result


def one_launch(q, *_, **__):
    return torch.zeros_like(q)


class Launcher:
    def __getitem__(self, _):
        return one_launch


def sol_attn(q, k, v, q_offset=0, **_):
    return one_launch(q)


TRITON = KernelChoice("triton", "", "", functools.partial(triton_kernel.fused, Shape(64, 64, 4, 3)))
KITCHEN = KernelChoice("comfy-kitchen", "", "", sol=KitchenSol(sol_attn))
CASES = {
    "dense": (Pattern(), TRITON),
    "radial": (Radial(0.2, True), TRITON),
    "sparge": (Sparge(0.5, 0.4), TRITON),
    "sol": (Sol(1.0), TRITON),
    "kitchen": (Sol(1.0), KITCHEN),
}


@pytest.fixture(autouse=True)
def counted_kernels(monkeypatch):
    for name in ("sparse_attention", "list_pieces"):
        monkeypatch.setattr(triton_kernel, name, Launcher())


@pytest.fixture(autouse=True)
def restored_mode_flags():
    """Modes that overlap in threads leave torch's global flags set, and torch.compile then compiles nothing."""
    with Counting():
        yield


def costs(case, heads=12, ranks=1, exchange="routed", text=0, cached=False, grid=GRID):
    """Each rank's counts for a whole job of one layer, after a first such job; and the messages of both."""
    (pattern, choice), more = CASES[case], {}
    spread, threads = even_spread(grid, pattern, ranks), Threads([choice] * ranks, CARD)

    def work(start):
        with Counting() as mode:
            rank = start()
            qkv = torch.empty(3, text + rank.carried, heads, 128, dtype=torch.float16, device=CARD).transpose(1, 2)
            rank.attend(qkv.unbind(), 0, one_launch, text).transpose(0, 1).flatten(1)  # as the model takes it
        return mode.counts

    if cached:
        threads.run(model_call_for(spread, exchange, keep=("next", 2, 5)), work)
        spread = dataclasses.replace(spread, ahead=Lookahead(grid, spread.owners, 2, 5))
        more = {"keep": ("own", 2, 5), "use": ("next", False)}
    job = model_call_for(spread, exchange, observe=ranks > 1, **more)
    threads.run(job, work)
    return threads.run(job, work), threads.sent


def test_the_count_sees_waits_and_uploads():
    x = torch.empty(4, device=CARD)
    with Counting() as mode:
        x[torch.arange(2)], torch.ones(2).to(CARD), x.tolist(), x[x > 0], x[1:].view(-1, 1)
    assert mode.counts == {"uploads": 2, "waits": 2, "launches": 3}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("more", [{}, {"text": 300}, {"cached": True}], ids=["video", "text", "cached"])
def test_one_rank_never_waits_and_launches_little_however_many_heads(case, more):
    (few,), (many,) = (costs(case, heads, grid=Grid(21, 45, 80), **more)[0] for heads in (2, 56))
    assert few == many
    assert (few["waits"], few["uploads"]) == (0, 0)
    assert 0 < few["launches"] <= 60


@pytest.mark.parametrize("case", ["dense", "radial", "kitchen"])
def test_one_rank_launches_the_kernel_and_nothing_else(case):
    assert costs(case)[0][0]["launches"] == 1


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("exchange", ["routed", "ulysses"])
def test_several_ranks_wait_only_to_learn_what_a_dynamic_pattern_asks_for(case, exchange):
    asks = exchange == "routed" and isinstance(CASES[case][0], Dynamic) and case != "kitchen"
    for counts in costs(case, ranks=3, exchange=exchange, text=300, cached=True)[0]:
        assert (counts["waits"], counts["uploads"]) == (asks, 0)


def test_heads_travel_in_larger_groups_when_each_takes_less_time():
    def groups(case, grid):
        return costs(case, heads=24, ranks=2, exchange="ulysses", grid=grid)[1]["qkv"] // 4

    large, small = Grid(21, 45, 80), Grid(6, 30, 52)
    assert (groups("dense", large), groups("dense", small)) == (12, 3)
    assert (groups("sol", large), groups("sol", GRID), groups("sol", small)) == (12, 3, 1)
