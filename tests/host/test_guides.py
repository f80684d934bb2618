"""LTX's guides in a long video."""

import pytest
import torch

from sparsp_core.errors import InputError
from tests.host import variants
from tests.host.kit import blocks, context_windows, error, node, ours, stock
from tests.host.with_sound import case, noise_of, vaes, with_ltx_guide, worst


def test_a_guide_lands_in_its_window_at_its_frame():
    """With no context, each window is a stock clip. The second has its guides 32 frames earlier."""
    plain = case("ltx", 8)
    inputs = with_ltx_guide(with_ltx_guide(with_ltx_guide(plain, 0, 2), 51, seed=2), 41, 2, seed=3)
    got = ours(inputs, blocks=blocks("blend", 4, 0, noise_mode="independent", lead_in=False))
    clips = (
        with_ltx_guide(case("ltx", 4), 0, 2),
        with_ltx_guide(with_ltx_guide(case("ltx", 4), 19, seed=2), 9, 2, seed=3),
    )
    for clip, noise, made in zip(clips, noise_of(plain)[0].split(4, 2), got.samples.split(4, 2), strict=False):
        noise = torch.nn.functional.pad(noise, (0, 0, 0, 0, 0, clip["latent_image"]["samples"].shape[2] - 4))
        assert error(made, variants.with_noise(clip, noise)[:, :, :4]) < 1e-4
    sides = {side: inputs[side] for side in ("positive", "negative")}
    assert torch.equal(got.samples[:, :, 8:], inputs["latent_image"]["samples"][:, :, 8:])
    assert node("LTXVCropGuides", **sides, latent=got.latent)[2]["samples"].shape[2] == 8


@pytest.mark.newer
@torch.inference_mode()
def test_a_guide_as_long_as_the_video_equals_stock_context_windows():
    inputs = with_ltx_guide(case("ltx2", 13), 0, 13)
    inputs["latent_image"]["samples"].tensors[1].normal_(generator=torch.Generator().manual_seed(1))
    inputs["latent_image"]["samples"].tensors[0][:, :, :13].normal_(generator=torch.Generator().manual_seed(2))
    given = {name: inputs[name] for name in ("model", "positive", "negative", "latent_image", "cfg")}
    given |= {"sampler": node("KSamplerSelect", sampler_name="euler"), "sigmas": torch.tensor([0.7, 0.4, 0])}
    mode = blocks("blend", 4, 2, noise_mode="independent", lead_in=False)
    got = ours(given, "SparSPSamplerCustom", noise=node("DisableNoise"), blocks=mode)
    given["model"] = context_windows(inputs["model"], 6, 2)
    assert worst(got.samples, node("SamplerCustom", **given, add_noise=False)[0]["samples"]) < 1e-4


def test_guides_are_not_part_of_the_video_and_a_weaker_one_counts_less():
    inputs = with_ltx_guide(case("ltx", 4), 9)
    got = ours(inputs, vae=vaes("ltx")["vae"])
    assert error(got.samples, stock(inputs)) < 1e-4
    assert got.report["final_frames"] == 25
    strong, weak = (ours(with_ltx_guide(case("ltx", 10), 70, strength=s), blocks=blocks()).samples for s in (1, 0.5))
    assert error(strong[:, :, :4], weak[:, :, :4]) < error(strong[:, :, 6:10], weak[:, :, 6:10]) > 1e-3


def test_guides_for_another_latent_are_refused():
    with pytest.raises(InputError, match="added to another latent"):
        ours(with_ltx_guide(case("ltx", 4), 9) | {"latent_image": {"samples": torch.zeros(1, 128, 4, 4, 4)}})
