"""Models that no adapter was written for: subclasses, a newer ComfyUI's forwards, and other architectures."""

import functools

import pytest
import torch

from sparsp_core.errors import InputError
from testkit import random_models
from tests.host import test_families, variants
from tests.host.kit import devices, empty, error, job, load, load_wan, node, ours, pool, pooled, randn, stock, text
from tests.host.variants import case, shown


@pytest.fixture
def findings(monkeypatch):
    """As on a ComfyUI that the pack was never tested on."""
    from sparsp_core import comfy_compat
    from sparsp_core.engine import model as adapters

    monkeypatch.setattr(comfy_compat, "VERSIONS", ())
    monkeypatch.setattr(adapters, "_findings", {})
    return lambda model: list(adapters.adapter_findings(model.model).values())


def without_adapter(monkeypatch, inputs):
    from sparsp_core.models.registry import ADAPTERS

    monkeypatch.delitem(ADAPTERS, type(inputs["model"].model).__name__)
    return inputs | {"model": inputs["model"].clone()}


def two_cards():
    return node("SparSPPool", devices=devices(2))


def in_lanes():
    report = shown()["report"]
    busy = all(worker["compute_s"] for worker in report["workers"])
    return report["layout"]["lanes"] == 2 and busy and not report["traffic"]["kv_bytes"]


@pytest.mark.parametrize("name", variants.named())
def test_every_variant_passes_its_own_trial(findings, name):
    inputs = case(name) | {"steps": 1}
    assert error(pooled(inputs, pool=pool(2, 1)), stock(inputs)) < 1e-4
    assert findings(inputs["model"]) == [None]


@pytest.mark.parametrize("family", ["wan", *test_families.NAMES])
def test_every_family_passes_its_own_trial(findings, family):
    model = test_families.model_of(family)
    for start in ("text", "image", "guide"):
        given = test_families.FAMILIES[family][1](start, 3, 5)
        test_families.sample(node("SparSPModel", model=model, pool=pool(1, 2)), *given, cfg=1)
    assert set(findings(model)) == {None}


def test_a_subclass_that_passes_is_split_by_its_parents_adapter(monkeypatch, findings):
    inputs = without_adapter(monkeypatch, case("camera"))
    assert error(pooled(inputs, pool=pool(1, 2)), stock(inputs)) < 1e-4
    assert shown()["report"]["traffic"]["kv_bytes"]
    with pytest.raises(InputError, match=r"WAN21_Camera.*SparSP Model"):
        ours(inputs)


def test_a_subclass_whose_layers_mix_tokens_keeps_them_together(monkeypatch, findings):
    inputs = without_adapter(monkeypatch, case("humo")) | {"cfg": 2.0}
    assert error(pooled(inputs, pool=two_cards()), stock(inputs)) < 1e-4
    assert "WAN21_HuMo works across the video's tokens" in shown()["text"]
    assert not shown()["report"]["traffic"]["kv_bytes"]


@pytest.mark.parametrize("name", variants.named("s2v", "animate2"))
def test_a_subclass_that_works_between_its_layers_gets_lanes(monkeypatch, findings, name):
    inputs = without_adapter(monkeypatch, case(name)) | {"cfg": 2.0}
    expected = stock(inputs)
    for _ in range(2):  # the second time it is known
        assert error(pooled(inputs, pool=pool(1, 2)), expected) < 1e-4
        assert in_lanes()
        assert "SparSP has no adapter for" in shown()["text"]


@pytest.mark.newer
def test_a_sampler_that_keeps_its_state_in_the_network_runs_as_stock():
    variants.extra("ar_video")
    model = load("causal", random_models.wan(1, 2), {"transformer": {"causal_ar": True}})
    assert type(model.model).__name__ == "WAN21_CausalAR"

    def sample(model):
        given = {
            "positive": text(1),
            "negative": text(2),
            "latent_image": empty(3),
            "sigmas": torch.tensor([1, 0.5, 0]),
        }
        return node("SamplerCustom", model=model, cfg=1.0, sampler=node("SamplerARVideo"), **given)[0]["samples"]

    assert error(sample(node("SparSPModel", model=model, pool=two_cards())), sample(model)) < 1e-6
    assert "ran on one card" in shown()["text"]


def built(name, **shape):
    """A model that the loader knows only at its full size."""
    import comfy.model_patcher
    import comfy.supported_models

    kind = getattr(comfy.supported_models, name)
    config = kind(kind.unet_config | shape)
    config.unet_config |= shape
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({})
    model.diffusion_model.load_state_dict(random_models.randomised(lambda **_: model.diffusion_model))
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


@functools.cache
def mochi():
    shape = {"depth": 2, "patch_size": 2, "num_heads": 2, "hidden_size_x": 48, "hidden_size_y": 32, "in_channels": 12}
    shape |= {"mlp_ratio_x": 256, "mlp_ratio_y": 4.0, "t5_feat_dim": 16, "learn_sigma": False, "qk_norm": True}
    return built("GenmoMochi", **shape, attend_to_padding=False, use_t5=True, timestep_scale=1000.0, qkv_bias=False)


def mochi_job(batch=1, cfg=2.0):
    prompts = {
        side: text(seed, 16, attention_mask=torch.ones(1, 7).long())
        for seed, side in enumerate(("positive", "negative"))
    }
    return job(mochi(), empty(3, batch=batch, channels=12), **prompts, cfg=cfg)


@pytest.mark.parametrize(("batch", "cfg"), [(1, 2.0), (2, 1.0)])
def test_another_architectures_branches_and_items_run_on_separate_cards(batch, cfg):
    inputs = mochi_job(batch, cfg)
    assert error(pooled(inputs, pool=pool(2)), stock(inputs)) < 1e-4
    assert in_lanes()
    assert "SparSP has no adapter for GenmoMochi" in shown()["text"]


def test_with_nothing_to_share_it_runs_as_stock_and_says_why():
    inputs = mochi_job(cfg=1.0)
    assert torch.equal(pooled(inputs, pool=two_cards()), stock(inputs))
    assert "one card" in shown()["text"]
    assert "nothing to share" in shown()["text"]


def test_an_override_that_mixes_the_branches_keeps_them_together():
    def mixing(attend, q, k, v, *args, **kw):
        return attend(q, k, v.flip(0), *args, **kw)

    inputs = mochi_job() | {"model": mochi().clone()}
    inputs["model"].model_options["transformer_options"]["optimized_attention_override"] = mixing
    expected = stock(inputs)
    assert error(pooled(inputs, pool=two_cards()), expected) < 1e-4 < error(stock(mochi_job()), expected)
    assert "report" in shown()


def test_a_batch_of_frames_is_not_cut():
    shape = {
        "model_channels": 32,
        "num_res_blocks": [1],
        "channel_mult": [1],
        "transformer_depth": [1],
        "out_channels": 4,
    }
    shape |= {
        "transformer_depth_output": [1, 1],
        "transformer_depth_middle": 1,
        "num_head_channels": 16,
        "image_size": 32,
    }
    shape |= {"use_spatial_transformer": True, "num_classes": "sequential", "legacy": False}
    shape |= {"extra_ff_mix_layer": True, "use_spatial_context": True, "video_kernel_size": [3, 1, 1]}
    shape |= {"merge_strategy": "learned_with_images", "merge_factor": 0.0}
    values = {"pooled_output": randn(1, 1024), "concat_latent_image": randn(1, 4, 8, 8)}
    prompts = {side: text(seed, 1024, 1, **values) for seed, side in enumerate(("positive", "negative"))}
    inputs = job(built("SVD_img2vid", **shape), {"samples": torch.zeros(4, 4, 8, 8)}, **prompts)
    assert error(pooled(inputs, pool=two_cards()), stock(inputs)) < 1e-4
    assert in_lanes()


def test_vace_gives_its_side_layers_what_the_model_would(findings):
    """With a picture's tokens among the prompt's, ComfyUI's versions differ in what those layers attend to."""
    model = load_wan("vace_with_picture", heads=2, layers=4, vace_layers=2, vace_in_dim=96)
    prompt = text(1, tokens=9, clip_vision_output=variants.vision(1))
    inputs = job(model, empty(3), positive=prompt, negative=prompt, cfg=1.0)
    for layout in (2, 1), (1, 2):
        assert error(pooled(inputs, pool=pool(*layout)), stock(inputs)) < 1e-4
    assert findings(model) == [None]
