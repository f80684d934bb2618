"""The Wan variants, HunyuanVideo 1.5 and Kandinsky 5 through SparSP Model against stock, each with a LoRA."""

import functools

import pytest

from tests.host import variants
from tests.host.kit import by_device, error, node, pool, pooled, stock
from tests.host.variants import case, shown
from tests.simulated_card import machine


@functools.cache
def stocks(name):
    expected = stock(case(name))
    assert error(stock(case(name, seed=2))[:, :, 2:], expected[:, :, 2:]) > 1e-3  # or a worker could ignore it unseen
    return expected


@pytest.mark.parametrize("name", variants.named())
@pytest.mark.parametrize("layouts", [[(1, 1)], [(3, 1), (1, 3)], [(2, 1), (1, 2)]], ids=["1", "3", "2"])
def test_it_equals_stock(name, layouts):
    for layout in layouts:
        assert error(pooled(case(name), pool=pool(*layout)), stocks(name)) < 1e-4, layout
        report = shown()["report"]
        assert (report["layout"]["stages"], report["layout"]["ranks"]) == layout
        assert all(worker["kv_bytes"] for worker in report["workers"]) == (layout[1] > 1)


def test_animates_faces_reach_their_latents():
    inputs = case("animate", faces=1) | {"steps": 1}
    expected = stock(inputs)
    assert error(stock(case("animate") | {"steps": 1}), expected) > 1e-3
    for layout in (2, 1), (1, 2):
        assert error(pooled(inputs, pool=pool(*layout)), expected) < 1e-4


@pytest.mark.parametrize("name", variants.named("s2v", "humo", "scail2", "dancer"))
def test_tokens_in_a_sparse_patterns_order_find_their_frames(name):
    """Every layer is dense here, but the tokens are placed for the pattern, with references on every rank."""
    attention = node("SparSPAttention", pattern="sparge", dense_steps=0, dense_layers=5)
    assert error(pooled(case(name), pool=pool(1, 2), attention=attention), stocks(name)) < 1e-4
    assert shown()["report"]["settings"]["attention"]["pattern"] == "sparge"


@pytest.mark.parametrize("name", variants.named("s2v", "animate2"))
def test_guidance_and_a_step_cache(name):
    inputs = case(name) | {"cfg": 3.0, "steps": 4}
    inputs["model"] = node("EasyCache", model=inputs["model"], reuse_threshold=3.0, start_percent=0.0, end_percent=1.0)
    assert error(pooled(inputs, pool=pool(1, 2)), stock(inputs)) < 1e-4
    assert "report" in shown()


@pytest.mark.newer
@pytest.mark.parametrize("dtype", ["default", "int8"])
@pytest.mark.parametrize("layout", [(2, 1), (1, 2)])
def test_animate_2s_cache_works_on_the_workers(dtype, layout):
    plain = case("animate2") | {"steps": 3, "cfg": 2.0}
    cached = plain | {"model": node("WanAnimate2Cache", model=plain["model"], device="cpu", dtype=dtype)}
    expected, moved = stock(cached), []
    if by_device(False, True):  # the race that the workers' cache must not have
        assert "in its allocation" in machine.current().take_faults()[0]
    for inputs in (plain, cached):
        got = pooled(inputs, pool=pool(*layout))
        moved.append(shown()["report"]["traffic"]["kv_bytes"])
    # Rounding can move a value to the next of int8's levels.
    assert error(got, expected) < (1e-4 if dtype == "default" else error(stock(plain), expected) / 3)
    # Both attentions move q, k, v and a result, 8 tensors in each of 6 calls. A remembered pose moves k and v alone.
    computed = 1 if dtype == "default" else 2
    assert moved[1] * 6 * 8 == moved[0] * (computed * 8 + (6 - computed) * 6)


@pytest.mark.newer
def test_animate_2_without_a_pose_and_with_sparse_attention_set_aside():
    inputs = case("animate2", pose_start_percent=0.5)
    assert error(pooled(inputs, pool=pool(1, 2), attention=node("SparSPAttention")), stock(inputs)) < 1e-4
    assert "SparSP Attention is set aside" in shown()["text"]
