"""One block is KSampler's clip, for every sampler, and each sampler works by blocks or is refused."""

import pytest
import torch

from sparsp_core.errors import InputError
from tests.host.kit import blocks, context_windows, empty, error, job, load_wan, node, ours, pool, pooled, randn, stock


def two_advanced(inputs, low, switch, low_cfg):
    shared = {key: inputs[key] for key in ("positive", "negative", "steps", "sampler_name", "scheduler")}
    shared["noise_seed"] = inputs["seed"]
    first = {
        "model": inputs["model"],
        "cfg": inputs["cfg"],
        "end_at_step": switch,
        "return_with_leftover_noise": "enable",
    }
    half = node("KSamplerAdvanced", **shared, **first, latent_image=inputs["latent_image"])
    second = {"model": low, "cfg": low_cfg, "start_at_step": switch, "add_noise": "disable"}
    return node("KSamplerAdvanced", **shared, **second, latent_image=half)["samples"]


def test_every_sampler_gives_ksamplers_clip(small):
    import comfy.samplers

    for name in comfy.samplers.KSampler.SAMPLERS:
        inputs = job(small, empty(2, 4, 4), sampler_name=name, denoise=0.9, steps=4)
        assert error(ours(inputs).samples, stock(inputs)) < (1e-2 if name == "dpm_adaptive" else 1e-4), name


def test_every_scheduler_gives_ksamplers_clip(small):
    import comfy.samplers

    for name in comfy.samplers.KSampler.SCHEDULERS:
        inputs = job(small, empty(2, 4, 4), scheduler=name)
        assert error(ours(inputs).samples, stock(inputs)) < 1e-4, name


def test_every_sampler_works_by_blocks_whatever_the_layout_or_is_refused(small):
    import comfy.samplers

    def outcome(name, layout):
        inputs = job(small, empty(5, 4, 4), sampler_name=name, denoise=0.9, blocks=blocks("paper", 2, 1))
        return ours(inputs, pool=layout).samples

    names = [name for name in comfy.samplers.KSampler.SAMPLERS if name != "dpm_adaptive"]
    as_stages = {name: outcome(name, pool(2)) for name in names}
    for name in names:
        assert error(outcome(name, pool(1, 2)), as_stages[name]) < 1e-4, name
    with pytest.raises(InputError, match="dpm_adaptive chooses its steps"):
        outcome("dpm_adaptive", pool(2))


def test_a_stochastic_sampler_draws_other_noise_for_each_block(small):
    inputs = job(small, empty(4), blocks=blocks("blend", 2, 0, lead_in=False))
    del inputs["seed"], inputs["steps"], inputs["scheduler"], inputs["sampler_name"]
    inputs |= {"noise": node("DisableNoise"), "sigmas": torch.tensor([0.9, 0.6, 0.3, 0])}
    for name, alike in (("euler", True), ("euler_ancestral", False)):
        got = ours(inputs, "SparSPSamplerCustom", sampler=node("KSamplerSelect", sampler_name=name)).samples
        assert torch.equal(got[:, :, :2], got[:, :, 2:]) == alike


@pytest.mark.parametrize("sampler", ["euler", "uni_pc"])
def test_two_experts_equal_two_chained_samplers(small, sampler):
    low = node("ModelSamplingSD3", model=load_wan("small_low", heads=1, layers=2, seed=1), shift=3.0)
    inputs = job(small, empty(3), steps=6, sampler_name=sampler)
    expected = two_advanced(inputs, low, 2, 1.0)
    assert error(ours(inputs, low_noise_model=low, switch_step=2, low_noise_cfg=1.0).samples, expected) < 1e-4


def test_guidance_that_both_experts_share_keeps_its_state_across_the_switch(small):
    inputs = job(model := node("APG", model=small, momentum=0.9), empty(3), steps=4)
    assert error(ours(inputs, low_noise_model=model).samples, two_advanced(inputs, model, 2, 3.0)) < 1e-4


def test_two_pooled_models_stay_warm_before_two_stock_samplers(small):
    from sparsp_core.ui import progress

    low, inputs = load_wan("small_low", heads=1, layers=2, seed=1), job(small, empty(3), steps=4)
    high_on_pool, low_on_pool = (node("SparSPModel", model=model, pool=pool(1, 2)) for model in (small, low))
    for seed in (1, 2):
        got = two_advanced(inputs | {"model": high_on_pool, "seed": seed}, low_on_pool, 2, 2.0)
        assert error(got, two_advanced(inputs | {"seed": seed}, low, 2, 2.0)) < 1e-4
    assert progress.runs[""].state["report"]["traffic"]["weight_bytes"] == 0
    assert ours(inputs, pool=pool(1, 2)).report["traffic"]["weight_bytes"] == 0


def test_sigmas_that_stop_above_zero_equal_sampler_custom_and_decode_nothing(small, vae):
    inputs = job(small, empty(3))
    shared = {key: inputs[key] for key in ("model", "positive", "negative", "latent_image", "cfg")}
    shared |= {"sampler": node("KSamplerSelect", sampler_name="dpmpp_2m"), "sigmas": torch.tensor([1, 0.8, 0.5])}
    got = ours(shared, "SparSPSamplerCustom", noise=node("RandomNoise", noise_seed=3), vae=vae)
    assert error(got.samples, node("SamplerCustom", **shared, noise_seed=3)[0]["samples"]) < 1e-4
    assert "sigmas stop above zero" in got.video.message


def test_a_masked_batch_with_indices_equals_ksampler(small):
    latent = {"samples": randn(2, 16, 3, 5, 7), "noise_mask": randn(1, 1, 40, 56).sigmoid(), "batch_index": [2, 5]}
    inputs = job(small, latent, denoise=0.5)
    assert error(ours(inputs).samples, stock(inputs)) < 1e-4


def test_denoise_zero_only_decodes(small, vae):
    got = ours(job(small, {"samples": randn(1, 16, 25, 4, 4)}, denoise=0.0), vae=vae)
    assert torch.equal(got.samples, randn(1, 16, 25, 4, 4))
    assert got.video.get_components().images.shape[0] == 97


def test_stock_context_windows_run_on_a_pooled_model(small):
    inputs = job(context_windows(small, 5, 2), empty(12))
    assert error(pooled(inputs, pool=pool(1, 2)), stock(inputs)) < 1e-4
