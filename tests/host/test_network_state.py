"""Step caches that keep their state inside the network give stock's result, with every worker at work."""

import psutil
import pytest
import torch

from sparsp_core.errors import InputError
from testkit import random_models
from tests.host.faults import before, cancelled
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
    randn,
    stock,
    text,
    with_lora,
)
from tests.host.test_carrying import on_pool, outcome, pack, patched, shown  # noqa: F401

pytestmark = pytest.mark.usefixtures("journals")
SIGMAS = torch.tensor([0.9, 0.8, 0.6, 0.5, 0.4, 0.2, 0])
BIASES = {"text_embedding.2": 256, "time_embedding.2": 256, "head.head": 64, "blocks.1.ffn.2": 256}
SKIPS = [False, True, False, True, True, False]


@pytest.fixture(scope="module")
def model(pack):  # noqa: F811
    return load_wan("cached", heads=2, layers=2)


def cached(model, latents=None, **values):
    return job(patched("step_cache", model, **values), latents or empty(7), steps=6, scheduler="ddim_uniform")


def skips(model):
    return model.get_model_object("diffusion_model").cached["skips"]


@pytest.mark.parametrize("layout", [(1, 2), (2, 1)])
def test_it_equals_stock_and_leaves_stocks_state(model, layout):
    inputs = cached(patched("guide", model))
    wanted, decided = stock(inputs), list(skips(model))
    assert 0 < sum(decided) < 5
    got, state = on_pool(inputs, pool=pool(*layout))
    assert error(got, wanted) < 1e-4 < 1e-3 < error(got, stock(inputs, model=patched("guide", model)))
    assert skips(model) == decided
    assert [worker["kv_bytes"] > 0 for worker in state["report"]["workers"]] == [layout[1] > 1] * 2


def test_an_override_that_the_cache_keeps_from_the_layers_stays_unused(model):
    inputs = cached(patched("kernel", model))
    got, state = on_pool(inputs)
    assert max(error(got, stock(inputs)), error(got, stock(cached(model)))) < 1e-4
    assert outcome(state) == "split", state["text"]


def test_a_large_tensor_leaves_one_worker_once_and_never_returns(model, monkeypatch):
    from sparsp_core.patches import network_state
    from sparsp_core.pool.model_requests import SendState
    from sparsp_core.pool.pool import Pool

    inputs, sent, submit = cached(model, empty(3, 54, 54)), [], Pool.submit

    def counting(self, workers, request):
        network_state.mapped(request.state if isinstance(request, SendState) else None, sent.append)
        return submit(self, workers, request)

    monkeypatch.setattr(Pool, "submit", counting)
    got, state = on_pool(inputs)
    large = [each for each in sent if each.shape.numel() > 1 << 20]
    assert outcome(state) == "split", state["text"]
    assert {each.data for each in large} == {None}
    assert len({each.number for each in large}) == skips(model)[:-1].count(False)
    wanted = stock(inputs)
    assert error(got, wanted) < 1e-4
    with before("RunModelCall", 2, lambda workers, _: psutil.Process(workers.processes[0].pid).kill()):
        assert error(on_pool(inputs)[0], wanted) < 1e-4
    assert "started again" in shown()["report"]["notes"][-1]


def test_workers_that_decide_differently_hand_the_run_to_stock_with_its_state(model, monkeypatch):
    from sparsp_core.pool.model_requests import RunsLayers
    from sparsp_core.pool.pool import Pool

    def split_on_a_skip(self, workers, request, call=Pool.call):
        replies = call(self, workers, request)
        return [replies[0], True] if isinstance(request, RunsLayers) else replies

    monkeypatch.setattr(Pool, "call", split_on_a_skip)
    got, state = on_pool(inputs := cached(model))
    assert error(got, stock(inputs)) < 1e-4
    assert "decided differently" in state["text"]


def test_state_that_needs_an_earlier_layers_result_is_left_to_stock(model):
    got, state = on_pool(inputs := cached(model, keeps=lambda first, last: first))
    assert error(got, stock(inputs)) < 1e-4
    assert "between its layers" in state["text"]


def by_blocks(model, latents, **values):
    shared = {"positive": text(1), "negative": text(2), "cfg": 2.0, "sigmas": SIGMAS}
    shared |= {"sampler": node("KSamplerSelect", sampler_name="euler"), "latent_image": {"samples": latents}}
    return shared | {"model": patched("step_cache", model, **values)}


def test_each_window_has_its_own_state_also_after_a_stop(model):
    """Blocks that do not see each other are separate clips."""
    latents, name = randn(1, 16, 6, 4, 6), "SparSPSamplerCustom"
    clips = [node("SamplerCustom", **by_blocks(model, part), add_noise=False) for part in latents.split(2, 2)]
    assert skips(model) == SKIPS
    wanted = torch.cat([clip[0]["samples"] for clip in clips], 2)
    settings = {"noise": node("DisableNoise"), "blocks": blocks("blend", 2, 0, lead_in=False)}
    settings["pool"] = node("SparSPPool", devices=devices(2))
    cancelled(by_blocks(model, latents), "RunModelCall", 17, name=name, **settings)
    got = ours(by_blocks(model, latents), name, **settings)
    assert error(got.samples, wanted) < 1e-4
    assert got.report["resumed_blocks"] == 1
    assert all(worker["kv_bytes"] for worker in got.report["workers"])


def test_the_samplers_refuse_a_cache_that_has_no_wrapper_to_tell_windows_apart():
    inputs = cached(load_wan("never_reset", heads=2, layers=2), wrapped=False)
    with pytest.raises(InputError, match=r"step_cache keeps state inside the network, with no wrapper"):
        ours(inputs, blocks=blocks())


@pytest.fixture(scope="module")
def adapted(pack):  # noqa: F811
    """A model whose LoRA changes the parts outside its layers. Stock loads a copy, so this one's are never merged."""

    def new(name):
        weights = random_models.wan(heads=2, layers=2)
        model = with_lora(load(name, weights), weights, 1)
        model.add_patches({f"diffusion_model.{path}.bias": (randn(size),) for path, size in BIASES.items()})
        return model

    return new("adapted"), new("adapted_for_stock")


@pytest.mark.parametrize(
    ("part", "expected"), [("", "split"), ("text_embedding", "split"), ("blocks.1.ffn.2", "stock")]
)
def test_a_wrapper_is_handed_the_real_network_with_its_lora(adapted, part, expected):
    own, stocks = (job(patched("uses_the_network", each, part=part), empty(7)) for each in adapted)
    wanted = stock(stocks)
    if expected == "split":
        assert error(ours(own).samples, wanted) < 1e-4
    else:
        with pytest.raises(InputError, match=rf"uses_the_network runs the network's {part}"):
            ours(own)
    got, state = on_pool(own)
    assert error(got, wanted) < 1e-4
    assert outcome(state) == expected, state["text"]


@pytest.mark.parametrize("layout", [(1, 2), (2, 1)])
def test_a_forecast_from_the_last_layers_results_equals_stock(adapted, layout):
    own, stocks = (job(patched("forecast", patched("guide", each)), empty(7), steps=6) for each in adapted)
    with before("RunModelCall", 5, pytest.fail):
        got, state = on_pool(own, pool=pool(*layout))
    assert error(got, stock(stocks)) < 1e-4 < 1e-3 < error(got, stock(stocks, model=patched("guide", adapted[1])))
    assert len(state["report"]["workers"]) == 2


def test_each_window_has_its_own_forecast(model):
    latents = randn(1, 16, 4, 4, 6)
    inputs = [
        by_blocks(model, part) | {"model": patched("forecast", model)} for part in (latents, *latents.split(2, 2))
    ]
    wanted = torch.cat([node("SamplerCustom", **each, add_noise=False)[0]["samples"] for each in inputs[1:]], 2)
    got = ours(
        inputs[0], "SparSPSamplerCustom", noise=node("DisableNoise"), blocks=blocks("blend", 2, 0, lead_in=False)
    )
    assert error(got.samples, wanted) < 1e-4


def test_a_last_layer_with_state_that_changes_its_result_is_never_wrong(model):
    inputs = job(patched("forecast", model, changes_from=0), empty(7), steps=6)
    got, state = on_pool(inputs)
    assert error(got, stock(inputs, model=patched("forecast", model, changes_from=0))) < 1e-4
    assert outcome(state) == "stock"
    with pytest.raises(InputError, match=r"forecast began to change.*Queue again"):
        on_pool(inputs | {"model": patched("forecast", model, changes_from=1)})
