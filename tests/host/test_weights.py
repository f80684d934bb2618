"""Each weight format, with LoRAs, against stock sampling."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

from scripts import in_process, random_models
from sparsp_core.errors import InputError
from tests.host.kit import empty, error, job, load, model_path, node, ours, pool, pooled, stock, with_lora

FP8 = torch.float8_e4m3fn


def _in_layers(weights):
    return [
        name.removesuffix(".weight") for name, value in weights.items() if name.startswith("blocks") and value.ndim == 2
    ]


def scaled_fp8(weights):
    found = {**weights, "scaled_fp8": torch.zeros(2, dtype=FP8)}
    for name in [name.removesuffix(".weight") for name, value in weights.items() if value.ndim == 2]:
        scale = found[f"{name}.scale_weight"] = weights[f"{name}.weight"].abs().max() / 400
        found[f"{name}.weight"] = (weights[f"{name}.weight"] / scale).to(FP8)
    return load("scaled", found)


def mixed(weights, form, top, dtype):
    found = dict(weights)
    for name in _in_layers(weights)[::2]:
        scale = found[f"{name}.weight_scale"] = weights[f"{name}.weight"].abs().max() / top
        found[f"{name}.weight"] = (weights[f"{name}.weight"] / scale).round().to(dtype)
        found[f"{name}.comfy_quant"] = torch.tensor(list(json.dumps({"format": form}).encode()), dtype=torch.uint8)
    return load(form, found)


def stored_as(weights, dtype):
    import comfy.sd

    random_models.save(
        {name: value.to(dtype) for name, value in weights.items()}, path := model_path("diffusion_models", "half")
    )
    return comfy.sd.load_diffusion_model(str(path), model_options={"dtype": dtype})


def as_gguf(weights):
    pack = Path(os.environ["COMFYUI_DIR"], "custom_nodes", "ComfyUI-GGUF")
    if not pack.is_dir():
        pytest.skip("needs a newer ComfyUI with ComfyUI-GGUF installed")
    import gguf

    path = model_path("diffusion_models", "q8").with_suffix(".gguf")
    path.parent.mkdir(parents=True, exist_ok=True)
    writer, kind = gguf.GGUFWriter(path, "wan"), gguf.GGMLQuantizationType.Q8_0
    for name, value in weights.items():
        if name.removesuffix(".weight") in _in_layers(weights):
            writer.add_tensor(name, gguf.quants.quantize(value.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, value.numpy())
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    in_process.load(pack)
    return node("UnetLoaderGGUF", unet_name=path.name)


def computing_in_bf16(weights):
    return node("ModelComputeDtype", model=stored_as(weights, torch.bfloat16), dtype="bf16")


FORMATS = [
    pytest.param(lambda weights: load("plain", weights), 1e-4, id="fp32"),
    pytest.param(lambda weights: stored_as(weights, torch.bfloat16), 1e-4, id="bf16"),
    pytest.param(computing_in_bf16, 4e-2, id="bf16 compute"),
    pytest.param(lambda weights: stored_as(weights, torch.float16), 1e-4, id="fp16"),
    pytest.param(lambda weights: load("fp8", weights, weight_dtype="fp8_e4m3fn"), 1e-4, id="fp8"),
    pytest.param(scaled_fp8, 1e-4, id="scaled fp8"),
    pytest.param(lambda w: mixed(w, "float8_e4m3fn", 400, FP8), 1e-4, id="mixed fp8", marks=pytest.mark.newer),
    pytest.param(lambda w: mixed(w, "int8_tensorwise", 127, torch.int8), 1e-2, id="int8", marks=pytest.mark.newer),
    pytest.param(as_gguf, 1e-4, id="gguf", marks=pytest.mark.newer),
]


@pytest.mark.parametrize(("make", "rounding"), FORMATS)
def test_a_format_with_loras_equals_stock(make, rounding):
    weights = random_models.wan(heads=2, layers=3)
    base = make(weights)
    stacks = [with_lora(with_lora(base, weights, 1), weights, 2, strength) for strength in (1.0, -0.7)]
    inputs, results = job(base, empty(2), steps=2), []
    for model in (*stacks, base):  # so the shared module holds the previous stack's LoRAs
        as_stages = ours(inputs, model=model, pool=pool(2)).samples
        results.append(stock(inputs, model=model))
        assert error(as_stages, results[-1]) < rounding
        assert error(pooled(inputs | {"model": model}, pool=pool(1, 2)), results[-1]) < rounding
    assert min(error(results[0], results[1]), error(results[0], results[2])) > 0.1
    assert torch.equal(stock(inputs, model=stacks[0]), results[0])


def test_mixed_fp8_that_a_files_metadata_describes_equals_stock_or_is_refused_on_an_old_host():
    import comfy.supported_models_base

    weights = random_models.wan(heads=1, layers=2)
    layers = {name: {"format": "float8_e4m3fn"} for name in _in_layers(weights)[::2]}
    for name in layers:
        scale = weights[f"{name}.weight_scale"] = weights[f"{name}.weight"].abs().max() / 400
        weights[f"{name}.weight"] = (weights[f"{name}.weight"] / scale).to(FP8)
    (path := model_path("diffusion_models", "described")).parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(weights, path, {"_quantization_metadata": json.dumps({"layers": layers})})
    inputs = job(node("UNETLoader", unet_name=path.name), empty(2))
    if hasattr(comfy.supported_models_base.BASE, "layer_quant_config"):
        with pytest.raises(InputError, match=r"mixed-precision weights.*Update ComfyUI"):
            ours(inputs)
    else:
        assert error(ours(inputs).samples, stock(inputs)) < 1e-4


@pytest.mark.newer
@pytest.mark.parametrize(
    ("stored", "built"), [(torch.float16, None), (torch.bfloat16, torch.float16), (torch.float16, FP8)]
)
def test_weights_that_dynamic_vram_leaves_in_their_files_dtype_are_cast(monkeypatch, stored, built):
    import comfy.memory_management
    import comfy.model_patcher
    import comfy.sd

    weights = random_models.wan(heads=1, layers=2, dtype=stored)

    def loaded():
        return comfy.sd.load_diffusion_model_state_dict(dict(weights), model_options={"dtype": built})

    with monkeypatch.context() as on_nvidia:  # the loader then does what it does there
        on_nvidia.setattr(comfy.memory_management, "aimdo_enabled", True)
        on_nvidia.setattr(comfy.model_patcher.ModelPatcher, "is_dynamic", lambda _: True)
        dynamic = loaded()
    network = dynamic.model.diffusion_model
    assert {parameter.dtype for parameter in network.parameters()} == {stored}
    dynamic.backup_buffers["model_sampling.sigmas"] = (network, dynamic.model.model_sampling.sigmas)  # as 0.45 has it
    inputs = job(with_lora(classic := loaded(), weights, 1), empty(2))
    got = ours(inputs, model=with_lora(dynamic, weights, 1))
    assert error(got.samples, stock(inputs)) < 1e-4
    assert got.report["traffic"]["weight_bytes"] == sum(p.nbytes for p in classic.model.diffusion_model.parameters())


def test_weights_travel_only_when_the_model_changes():
    weights = random_models.wan(heads=1, layers=2)
    inputs = job(load("travel", weights), empty(2))

    def sent(**changes):
        return ours(inputs, **changes).report["traffic"]["weight_bytes"]

    assert sent() == sum(value.nbytes for value in weights.values())
    assert sent(seed=9, positive=inputs["negative"]) == 0
    assert sent(model=node("ModelSamplingSD3", model=inputs["model"], shift=2.0)) == 0
    assert sent(model=with_lora(inputs["model"], weights, 1)) > 0


def test_a_lora_after_the_node_takes_effect_and_the_input_model_is_unchanged():
    import comfy.model_management

    weights = random_models.wan(heads=1, layers=2)
    inputs = job(load("after", weights), empty(2))
    got = stock(inputs, model=with_lora(node("SparSPModel", model=inputs["model"], pool=pool(2)), weights, 1))
    assert inputs["model"].model not in [entry.model.model for entry in comfy.model_management.current_loaded_models]
    assert not any(inputs["model"].wrappers.values())
    assert error(got, stock(inputs, model=with_lora(inputs["model"], weights, 1))) < 1e-4
