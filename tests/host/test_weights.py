"""Each weight format, with LoRAs, against stock sampling."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

from sparsp_core.errors import InputError
from testkit import in_process, random_models
from tests.host import dynamic_vram
from tests.host.faults import before
from tests.host.kit import (
    by_device,
    empty,
    error,
    job,
    load,
    model_path,
    node,
    ours,
    pool,
    pooled,
    randn,
    stock,
    text,
    with_lora,
)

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


def with_rounding(model, on_cpu):
    """A card computes in half precision where a CPU takes fp32, and magnifies that if it rounds its inputs to fp8."""
    half = (model.get_model_object("manual_cast_dtype") or model.model_dtype()) != torch.float32
    in_fp8 = any(getattr(module, "quant_format", "") == "float8_e4m3fn" for module in model.model.modules())
    return model, by_device(on_cpu, max(on_cpu, 3e-2 if in_fp8 else 2e-3 * half))


@pytest.mark.parametrize(("make", "rounding"), FORMATS)
def test_a_format_with_loras_equals_stock(make, rounding):
    weights = random_models.wan(heads=2, layers=3)
    base, rounding = with_rounding(make(weights), rounding)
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
        assert error(ours(inputs).samples, stock(inputs)) < with_rounding(inputs["model"], 1e-4)[1]


def built_as(weights, stored, built):
    import comfy.sd

    random_models.save({k: v.to(stored) for k, v in weights.items()}, path := model_path("diffusion_models", "built"))
    return comfy.sd.load_diffusion_model(str(path), model_options={"dtype": built})


def with_patches(model, name, tensors):
    random_models.save({f"diffusion_model.{key}": value for key, value in tensors.items()}, model_path("loras", name))
    return node("LoraLoaderModelOnly", model=model, lora_name=f"{name}.safetensors", strength_model=1.0)


def with_differences(model):
    """On a layer's own parameter, which ComfyUI skips, and on a norm and a bias."""
    width = model.model.diffusion_model.dim
    keys = {"modulation.diff": (1, 6, width), "norm3.diff": (width,), "self_attn.o.diff_b": (width,)}
    return with_patches(model, f"differences{width}", {f"blocks.0.{k}": 0.3 * randn(*s) for k, s in keys.items()})


@pytest.mark.newer
@pytest.mark.parametrize(
    ("make", "compute"),
    [
        pytest.param(scaled_fp8, "default", id="scaled fp8"),
        pytest.param(scaled_fp8, "bf16", id="scaled fp8 in bf16"),
        pytest.param(lambda w: mixed(w, "int8_tensorwise", 127, torch.int8), "default", id="int8"),
        pytest.param(lambda w: built_as(w, torch.float16, None), "default", id="fp16 file"),
        pytest.param(lambda w: built_as(w, torch.bfloat16, torch.bfloat16), "bf16", id="bf16"),
        pytest.param(lambda w: built_as(w, torch.bfloat16, torch.float16), "default", id="bf16 file as fp16"),
        pytest.param(lambda w: built_as(w, torch.float16, FP8), "default", id="fp16 file as fp8"),
    ],
)
def test_under_dynamic_vram_the_weights_are_cast_and_rounded_as_the_hosts(monkeypatch, make, compute):
    weights = random_models.wan(heads=2, layers=2)
    dynamic_vram.switch_on(monkeypatch)
    base = make(weights)
    assert base.is_dynamic()
    if compute != "default":
        base = node("ModelComputeDtype", model=base, dtype=compute)
    inputs = job(with_differences(with_lora(base, weights, 1)), empty(2), cfg=1.0, steps=2)
    first = ours(inputs).samples
    assert error(first, expected := dynamic_vram.resident(inputs)) < 1e-4
    other = with_lora(base, weights, 2)  # now the shared module is as dynamic VRAM has left it
    assert error(ours(inputs, model=other).samples, dynamic_vram.resident(inputs | {"model": other})) < 1e-4
    assert error(dynamic_vram.resident(inputs | {"model": base}), expected) > 0.1


@pytest.mark.newer
def test_weights_that_the_host_maps_are_mapped_from_the_same_file_unless_it_was_replaced(monkeypatch):
    from sparsp_core.weights import store

    weights, others = (random_models.wan(heads=2, layers=2, seed=seed) for seed in (0, 1))
    dynamic_vram.switch_on(monkeypatch)
    made, region = [], store.Region
    monkeypatch.setattr(store, "Region", lambda size: made.append(size) or region(size))
    size = sum(tensor.nbytes for tensor in weights.values())
    kept, replaced = (job(load(name, weights), empty(2)) for name in ("kept", "replaced"))
    model_path("diffusion_models", "replaced").unlink()
    random_models.save(others, model_path("diffusion_models", "replaced"))
    for inputs, copied in ((kept, False), (replaced, True)):
        assert error(ours(inputs).samples, dynamic_vram.resident(inputs)) < 1e-4
        assert made.pop() > size if copied else made.pop() < 0.02 * size


def test_only_the_weights_that_the_host_would_patch_are_patched():
    base = load("skipped", random_models.wan(heads=1, layers=2))
    inputs = job(with_differences(base), empty(2))
    assert "diffusion_model.blocks.0.modulation" in inputs["model"].patches or not hasattr(base, "is_dynamic")
    inputs["model"].add_patches({"diffusion_model.blocks.1.modulation": (randn(1, 6, 128),)})
    assert error(ours(inputs).samples, stock(inputs)) < 1e-4 < 0.01 < error(stock(inputs), stock(inputs, model=base))


@pytest.mark.parametrize("by", ["lora", "difference"])
def test_a_patch_that_widens_the_first_layer_equals_stock(by):
    base = load("narrow", random_models.wan(heads=1, layers=2))
    if by == "lora":
        tensors = {"lora_up.weight": randn(128, 4), "lora_down.weight": 0.1 * randn(4, 32, 1, 2, 2)}
        tensors["reshape_weight"] = torch.tensor([128, 32, 1, 2, 2])
        wide = with_patches(base, "wide", {f"patch_embedding.{key}": value for key, value in tensors.items()})
    else:
        padded = ("diff", (0.1 * randn(128, 32, 1, 2, 2), {"pad_weight": True}))
        (wide := base.clone()).add_patches({"diffusion_model.patch_embedding.weight": padded})
    control = {"concat_latent_image": randn(1, 16, 2, 6, 10)}
    inputs = job(wide, empty(2), positive=text(1, **control), negative=text(2, **control))
    got = ours(inputs).samples, pooled(inputs, pool=pool(1, 2))
    expected = stock(inputs)
    assert max(error(each, expected) for each in got) < 1e-4
    narrow = ours(inputs, model=base).samples  # while the host's module is still wide
    assert error(narrow, stock(inputs, model=base)) < 1e-4 < 0.1 < error(narrow, expected)


def test_what_the_workers_cannot_merge_is_merged_on_the_host(monkeypatch):
    from sparsp_core.engine import pools

    weights = random_models.wan(heads=1, layers=2)
    other = load("merged_in", random_models.wan(heads=1, layers=2, seed=1))
    (blended := with_lora(load("merged", weights), weights, 1)).add_patches(
        other.get_key_patches("diffusion_model.blocks.1."), 0.5, 0.5
    )
    inputs = job(blended, empty(2))
    assert error(ours(inputs).samples, stock(inputs)) < 1e-4
    for handle in pools.warm_pools():
        monkeypatch.setattr(handle, "like_host", [])
    inputs["model"] = with_lora(blended, weights, 2)
    with before("Merge", 1, lambda *_: pytest.fail("a card of another kind would round differently")):
        assert error(ours(inputs).samples, stock(inputs)) < 1e-4


def test_a_patch_that_fails_on_the_host_ends_the_run_with_its_cause():
    def broken(_):
        raise ArithmeticError("no such strength")

    inputs = job(load("broken", random_models.wan(heads=1, layers=2)), empty(2))
    (model := inputs["model"].clone()).add_patches(
        {("diffusion_model.blocks.1.ffn.0.bias", None, broken): (randn(256),)}
    )
    with pytest.raises(RuntimeError, match="no such strength"):
        ours(inputs, model=model)
    assert error(ours(inputs).samples, stock(inputs)) < 1e-4


def test_weights_travel_only_when_the_model_changes():
    weights = random_models.wan(heads=1, layers=2)
    inputs = job(load("travel", weights), empty(2))

    def sent(**changes):
        return ours(inputs, **changes).report["traffic"]["weight_bytes"]

    assert sent() == sum(value.nbytes for value in weights.values())
    assert sent(seed=9, positive=inputs["negative"]) == 0
    assert sent(model=node("ModelSamplingSD3", model=inputs["model"], shift=2.0)) == 0
    assert sent(pool=pool(1, 2)) == 0
    assert sent(model=with_lora(inputs["model"], weights, 1)) > 0


def test_a_lora_after_the_node_takes_effect_and_the_input_model_is_unchanged():
    import comfy.model_management

    weights = random_models.wan(heads=1, layers=2)
    inputs = job(load("after", weights), empty(2))
    got = stock(inputs, model=with_lora(node("SparSPModel", model=inputs["model"], pool=pool(2)), weights, 1))
    assert inputs["model"].model not in [entry.model.model for entry in comfy.model_management.current_loaded_models]
    assert not any(inputs["model"].wrappers.values())
    assert error(got, stock(inputs, model=with_lora(inputs["model"], weights, 1))) < 1e-4
