"""Micro-batches, which hide a slow link behind the whole layer, give stock's result for every family."""

import pytest

from sparsp_core.planner import cost
from sparsp_core.planner.micro_batches import MicroBatching
from tests.host import test_families, variants
from tests.host.cards import usage
from tests.host.faults import cancelled
from tests.host.kit import blocks, empty, error, job, load_wan, node, ours, pool, pooled, stock
from tests.host.test_carrying import pack, patched  # noqa: F401
from tests.host.test_variants import stocks
from tests.host.variants import case, shown


@pytest.fixture(autouse=True)
def three(monkeypatch):
    monkeypatch.setattr(cost, "best_micro_batching", lambda *_: MicroBatching(3, early=0.5, eager=0.5, heads=1))


@pytest.fixture(scope="module")
def model(comfy_base):
    return load_wan("five_heads", heads=5, layers=4)


def batches():
    """How many micro-batches each worker had in its last model call."""
    return {worker["micro_batches"] for worker in shown()["report"]["workers"]}


@pytest.mark.parametrize("family", test_families.NAMES)
@pytest.mark.parametrize("override", [False, True])
def test_every_family(family, override):
    prompt, latent = test_families.FAMILIES[family][1]("image", 3, 3)
    model = patched("kernel", test_families.model_of(family)) if override else test_families.model_of(family)
    got = test_families.sample(node("SparSPModel", model=model, pool=pool(1, 2)), prompt, latent)
    assert max(map(error, got, test_families.sample(model, prompt, latent))) < 1e-4
    assert batches() == {3}


@pytest.mark.parametrize("name", variants.named())
def test_every_variant(name):
    assert error(pooled(case(name), pool=pool(1, 2)), stocks(name)) < 1e-4
    assert batches() == {1 if name == "animate2" else 3}  # its adapter has an attention of its own


def test_stages_of_ranks_and_tokens_in_a_patterns_order(model):
    inputs = job(model, empty(5, 20, 24), steps=2)
    attention = node("SparSPAttention", pattern="sparge", dense_steps=1.0)
    for layout, more in ((2, 2), {}), ((1, 3), {"attention": attention}):
        assert error(pooled(inputs, pool=pool(*layout), **more), stock(inputs)) < 1e-4
        assert batches() == {3}


def test_a_patch_inside_the_layers_sees_one_part_of_the_tokens_at_a_time(model):
    inputs = job(patched("guide", model), empty(3))
    assert error(pooled(inputs, pool=pool(1, 2)), stock(inputs)) < 1e-4
    assert (batches(), shown()["report"]["layout"]["micro_batches"]) == ({1}, 1)


@pytest.mark.usefixtures("journals")
def test_a_cancel_unwinds_them_and_the_job_resumes(model):
    inputs = job(model, empty(10), blocks=blocks(), pool=pool(1, 2))
    expected = ours(inputs, pool=pool(2)).samples
    cancelled(inputs, "RunModelCall", 9)
    assert error(ours(inputs).samples, expected) < 1e-4


@pytest.mark.simulated
def test_each_costs_about_one_layers_launches_and_waits(monkeypatch):
    def counted(layers, batching):
        monkeypatch.setattr(cost, "best_micro_batching", lambda *_: batching)
        inputs = job(patched("kernel", load_wan(f"counted_{layers}", heads=4, layers=layers)), empty(3), steps=1, cfg=1)
        inputs["model"] = node("SparSPModel", model=inputs["model"], pool=pool(1, 2))
        stock(inputs)
        earlier = [usage(name)[1] for name in ("launches", "waits")]
        stock(inputs)
        return [usage(name)[1] - then for name, then in zip(("launches", "waits"), earlier, strict=True)]

    def measured(batching):
        (launches, waits), (fewer, _) = counted(4, batching), counted(2, batching)
        return (launches - fewer) / 2, waits  # a race between threads can save one wait, so those are not subtracted

    (launches, waits), (in_three, waits_in_three) = map(measured, (None, MicroBatching(3, heads=1)))
    assert launches < in_three < 3.5 * launches
    assert waits < waits_in_three <= 3 * waits  # of the copying threads, one for each piece in each direction
