"""Every card computes as ComfyUI's own does, or is left out with the reason.

There is no guidance here: stock would batch its branches, and eight bits magnify the rounding that this changes.
"""

import json

import pytest
import torch

from sparsp_core.errors import InputError
from testkit import random_models
from tests.host.kit import empty, error, job, load, node, ours, pool, pooled, stock, with_lora
from tests.host.test_weights import FP8, mixed

pytestmark = pytest.mark.simulated


@pytest.fixture(autouse=True)
def _in_half_precision(monkeypatch):
    import comfy.cli_args

    monkeypatch.setattr(comfy.cli_args.args, "fp32_unet", False)


def scaled_for_fp8_matmul(weights):
    found = {**weights, "scaled_fp8": torch.zeros(0, dtype=FP8)}
    for name in [name.removesuffix(".weight") for name, value in weights.items() if value.ndim == 2]:
        scale = found[f"{name}.scale_weight"] = weights[f"{name}.weight"].abs().max() / 400
        found[f"{name}.weight"], found[f"{name}.scale_input"] = (weights[f"{name}.weight"] / scale).to(FP8), 20 * scale
    return load("scaled_matmul", found)


def with_fast_flag(weights, monkeypatch):
    import comfy.cli_args

    monkeypatch.setattr(comfy.cli_args.args, "fast", {comfy.cli_args.PerformanceFeature.Fp8MatrixMultiplication})
    return load("flagged", weights, weight_dtype="fp8_e4m3fn")


FP8_MODELS = [
    pytest.param(lambda weights, _: load("fast", weights, weight_dtype="fp8_e4m3fn_fast"), id="fp8_e4m3fn_fast"),
    pytest.param(lambda weights, _: scaled_for_fp8_matmul(weights), id="scaled"),
    pytest.param(with_fast_flag, id="--fast"),
    pytest.param(lambda weights, _: mixed(weights, "float8_e4m3fn", 400, FP8), id="mixed", marks=pytest.mark.newer),
]


@pytest.mark.parametrize("make", FP8_MODELS)
def test_an_fp8_matmul_follows_comfyuis_card_whichever_card_has_the_layer(machine_with, monkeypatch, make):
    weights, by_first_card = random_models.wan(heads=2, layers=4), []
    for cards in (("4090", "3060"), ("3060", "4090")):
        machine_with(*cards)
        inputs = job(with_lora(make(weights, monkeypatch), weights, 1), empty(2), steps=2, cfg=1.0)
        result = ours(inputs, pool=pool(2))
        by_first_card.append(stock(inputs))
        assert len(result.report["workers"]) == 2
        assert error(result.samples, by_first_card[-1]) < 2e-3
        assert error(pooled(inputs, pool=pool(1, 2, exchange="ulysses")), by_first_card[-1]) < 2e-3
    assert error(*by_first_card) > 1e-2


def nvfp4(weights):
    from comfy.quant_ops import QuantizedTensor

    found = dict(weights)
    for name in [name for name in weights if name.endswith("ffn.0.weight")]:
        found |= QuantizedTensor.from_float(weights[name].bfloat16(), "TensorCoreNVFP4Layout").state_dict(name)
        settings = json.dumps({"format": "nvfp4"}).encode()
        found[name.replace("weight", "comfy_quant")] = torch.tensor(list(settings), dtype=torch.uint8)
    return load("nvfp4", found)


@pytest.mark.newer
def test_a_card_without_comfyuis_nvfp4_matmul_is_left_out(machine_with):
    machine_with("5090", "4090")
    inputs = job(nvfp4(random_models.wan(heads=2, layers=4)), empty(2), steps=2, cfg=1.0)
    result = ours(inputs, pool=node("SparSPPool", devices="0,1"))
    assert error(result.samples, stock(inputs)) < 2e-3
    (note,) = result.report["notes"]
    assert note.startswith("cuda:1 (worker 1) is left out, because it lacks the nvfp4 matmul")
    with pytest.raises(InputError, match=r"lacks the nvfp4 matmul .* No layout fits"):
        ours(inputs, pool=pool(2))
    assert torch.equal(pooled(inputs, pool=node("SparSPPool", devices="1,1")), stock(inputs))


@pytest.mark.newer
def test_a_card_with_an_nvfp4_matmul_does_without_where_comfyuis_has_none(machine_with):
    machine_with("4090", "5090")
    inputs = job(nvfp4(random_models.wan(heads=2, layers=4)), empty(2), steps=2, cfg=1.0)
    result = ours(inputs, pool=pool(2))
    assert len(result.report["workers"]) == 2
    assert error(result.samples, stock(inputs)) < 2e-3
