"""SparSP Sampler Custom Advanced against SamplerCustomAdvanced, with every kind of guider."""

import json

import pytest
import torch

from sparsp_core.errors import InputError
from tests.host import variants, with_sound
from tests.host.kit import blocks, context_windows, empty, error, node, pool, text
from tests.host.with_sound import worst


def skipping(model):
    """Another pack's kind of guider: it has a patch of its own, which it turns on for a second call in each step."""
    import comfy.samplers

    class Skipping(comfy.samplers.CFGGuider):
        def predict_noise(self, x, timestep, model_options, seed=None):
            calls = []
            for self.flag["skip"] in (False, True):
                calls += comfy.samplers.calc_cond_batch(
                    self.inner_model, [self.conds["it"]], x, timestep, model_options
                )
            return calls[0] + 0.5 * (calls[0] - calls[1])

    flag, model = {"skip": False}, model.clone()
    model.set_model_patch_replace(
        lambda args, extra: args if flag["skip"] else extra["original_block"](args), "dit", "double_block", 1
    )
    guider = Skipping(model)
    guider.inner_set_conds({"it": text(1)})
    guider.flag = flag
    return guider


def dual(model, style="regular", scale=2.0):
    prompts = {"cond1": text(1), "cond2": text(3, tokens=5), "negative": text(2)}
    return node("DualCFGGuider", model=model, **prompts, cfg_conds=scale, cfg_cond2_negative=3.0, style=style)


GUIDERS = {
    "basic": lambda model: node("BasicGuider", model=model, conditioning=text(1)),
    "cfg": lambda model: node("CFGGuider", model=model, positive=text(1), negative=text(2), cfg=3.0),
    "dual": dual,
    "nested": lambda model: dual(model, "nested"),
    "skipping": skipping,
}


def given(guider, latent, sigmas=(1, 0.8, 0.5, 0.3), sampler="euler"):
    noise, chosen = node("RandomNoise", noise_seed=3), node("KSamplerSelect", sampler_name=sampler)
    return {"noise": noise, "guider": guider, "sampler": chosen, "sigmas": torch.tensor(sigmas), "latent_image": latent}


def ours(inputs, **more):
    output, denoised, _, report = node("SparSPSamplerCustomAdvanced", **inputs, pool=pool(2), **more)
    return output["samples"], denoised["samples"], json.loads(report)


def assert_as_stock(inputs, stock_inputs=None, **more):
    *got, report = ours(inputs, **more)
    expected = [each["samples"] for each in node("SamplerCustomAdvanced", **stock_inputs or inputs)]
    assert max(map(worst, got, expected)) < 1e-4
    return got, report


@pytest.mark.parametrize("name", GUIDERS)
def test_both_outputs_equal_stocks_for_a_clip_and_for_context_windows(small, name):
    (output, denoised), report = assert_as_stock(given(GUIDERS[name](small), empty(3, 4, 4)))
    assert error(output, denoised) > 0.05
    assert report["window_passes"] == 3
    long, windows = empty(10, 4, 4), blocks("blend", 4, 2, noise_mode="independent", lead_in=False)
    stock = given(GUIDERS[name](context_windows(small, 6, 2)), long)
    assert assert_as_stock(given(GUIDERS[name](small), long), stock, blocks=windows)[1]["blocks"] == 2


@pytest.mark.parametrize("sampler", ["uni_pc", "dpm_2", "euler_cfg_pp"])
@pytest.mark.parametrize("name", ["basic", "dual"])
def test_samplers_whose_last_estimate_is_not_their_result(small, name, sampler):
    assert_as_stock(given(GUIDERS[name](small), empty(2, 4, 4), (0.9, 0.7, 0.4, 0.0), sampler))


def test_a_resumed_job_has_its_estimate_and_another_scale_is_another_job(small, vae, journals, monkeypatch):
    from sparsp_core.sampling.output_buffer import OutputBuffer

    def fail(*_):
        raise RuntimeError("the end")

    first, other = (given(dual(small, scale=scale), empty(3, 4, 4), (1, 0.6, 0.0), "uni_pc") for scale in (2.0, 4.0))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="the end"):
        patch.setattr(OutputBuffer, "finished", fail)
        ours(first, vae=vae)
    assert assert_as_stock(other, vae=vae)[1]["window_passes"] == 2
    assert assert_as_stock(first, vae=vae)[1]["window_passes"] == 0


def test_what_windows_cannot_take_runs_as_stock_or_is_refused_by_name(small, vae):
    import comfy.samplers

    class Louder(comfy.samplers.CFGGuider):
        def sample(self, noise, *args, **kwargs):
            return super().sample(1.5 * noise, *args, **kwargs)

    guider = Louder(small)
    guider.set_conds(text(1), text(2))
    (note,) = assert_as_stock(given(guider, empty(3, 4, 4)))[1]["notes"]
    assert "Louder" in note
    for more, latents in (({"vae": vae}, 3), ({}, 30)):
        with pytest.raises(InputError, match="guider is a Louder"):
            ours(given(guider, empty(latents, 4, 4)), **more)


@pytest.mark.newer
def test_h3_with_a_basic_guider():
    case = with_sound.case("minimax", 7)
    guider = node("BasicGuider", model=case["model"], conditioning=case["positive"])
    assert_as_stock(given(guider, case["latent_image"], sampler="res_multistep"))


@pytest.mark.newer
def test_ltx_guides_picture_and_sound_by_their_own_scales_in_windows_of_any_length():
    def inputs(latents, video_cfg=2.0, audio_cfg=5.0):
        case = with_sound.case("ltx2", latents)
        sides = {name: case[name] for name in ("model", "positive", "negative")}
        guider = node("LTXVDualCFGGuider", **sides, video_cfg=video_cfg, audio_cfg=audio_cfg)
        return given(guider, case["latent_image"], (1, 0.5))

    variants.extra("lt")
    assert_as_stock(inputs(4))
    # After one step, each stream shows only its own scale.
    mixed, as_picture, as_sound = (
        ours(inputs(11, *scales), blocks=blocks("matched", 4, 2))[0].unbind() for scales in ((2, 5), (2, 2), (5, 5))
    )
    assert error(mixed[0], as_picture[0]) < 1e-4 < 1e-2 < error(mixed[0], as_sound[0])
    assert error(mixed[1], as_sound[1]) < 1e-4 < 1e-2 < error(mixed[1], as_picture[1])


@pytest.mark.newer
def test_a_guider_with_a_second_model_runs_as_stock(small):
    other = node("ModelSamplingSD3", model=small, shift=3.0)
    guider = node("DualModelGuider", model=small, model_negative=other, positive=text(1), negative=text(2), cfg=3.0)
    assert "second model" in assert_as_stock(given(guider, empty(3, 4, 4)))[1]["notes"][0]
