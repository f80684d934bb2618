"""The wiring of Wan's stock templates, as stages and as ranks, and the long-video node."""

from types import SimpleNamespace

import pytest
import torch

from tests.host.faults import cancelled
from tests.host.kit import blocks, context_windows, error, job, load_wan, node, ours, pool, randn, stock, text

SIZE = {"width": 48, "height": 32}


def pictures(count, seed=0):
    return randn(count, 32, 48, 3, seed=seed).sigmoid()


def conditioned(model, kind, vae, **inputs):
    made = node(kind, positive=text(1), negative=text(2), vae=vae, **SIZE, **inputs)
    return job(model, made[2], positive=made[0], negative=made[1], steps=2)


def assert_equals_stock(inputs, **more):
    expected = stock(inputs)
    for layout in ((2, 1), (1, 2)):
        got = ours(inputs, pool=pool(*layout), **more)
        assert error(got.samples, expected) < 1e-4
    return got


def test_21_image_to_video_with_clip_vision(vae):
    seen = SimpleNamespace(penultimate_hidden_states=randn(1, 257, 1280))
    model = load_wan("clip", heads=1, layers=2, in_dim=36, model_type="i2v")
    inputs = conditioned(model, "WanImageToVideo", vae, length=9, start_image=pictures(1), clip_vision_output=seen)
    assert_equals_stock(inputs)
    long = conditioned(model, "SparSPWanLongVideo", vae, seconds=2, start_image=pictures(1), clip_vision_output=seen)
    blind = conditioned(model, "SparSPWanLongVideo", vae, seconds=2, start_image=pictures(1))
    last_seen, last_blind = (ours(each, blocks=blocks()).samples[:, :, -1] for each in (long, blind))
    assert error(last_seen, last_blind) > 1e-3


def test_22_first_and_last_frame(small_i2v, vae):
    ends = {"start_image": pictures(1), "end_image": pictures(1, 1)}
    assert_equals_stock(conditioned(small_i2v, "WanFirstLastFrameToVideo", vae, length=13, **ends))


def test_fun_control(vae):
    model = load_wan("control", heads=1, layers=2, in_dim=48)
    assert_equals_stock(conditioned(model, "WanFunControlToVideo", vae, length=9, control_video=pictures(9)))


def test_22_fun_control_with_a_reference(vae):
    model = load_wan("reference", heads=1, layers=2, in_dim=52, in_dim_ref_conv=16)
    given = {"control_video": pictures(9), "ref_image": pictures(1, 1)}
    assert_equals_stock(conditioned(model, "Wan22FunControlToVideo", vae, length=9, **given))


@pytest.fixture(scope="module")
def vace(comfy_base):
    return load_wan("vace", heads=1, layers=4, vace_layers=2, vace_in_dim=96)


@pytest.mark.parametrize("mode", ["auto", "matched", "chain"])
def test_a_vace_reference_reaches_the_last_window_and_stays_out_of_the_video_by_itself(vace, vae, mode):
    def made(seed, **more):
        inputs = conditioned(vace, "WanVaceToVideo", vae, length=41, reference_image=pictures(1, seed))
        return ours(inputs, blocks=blocks(mode, 2, 0, **more), vae=vae)

    got = made(1)
    assert error(got.samples[:, :, -1], made(2).samples[:, :, -1]) > 1e-3
    assert got.video.get_components().images.shape[0] == 41
    if mode == "matched":
        assert torch.equal(made(1, anchor="off").samples[:, :, -1], made(2, anchor="off").samples[:, :, -1])


def test_vace_of_the_trained_length_with_a_reference_is_one_block(vace, vae):
    inputs = conditioned(vace, "WanVaceToVideo", vae, length=81, reference_image=pictures(1))
    assert error(ours(inputs).samples, stock(inputs)) < 1e-4


@pytest.mark.parametrize(("length", "trim", "settings"), [(41, 0, ("matched", 2, 0)), (81, 1, ("auto", -1, -1))])
def test_a_vace_journal_of_format_1_resumes_with_its_own_windows(vace, vae, journals, length, trim, settings):
    from sparsp_core.models.wan.side_layers import Vace

    inputs = conditioned(vace, "WanVaceToVideo", vae, length=length, reference_image=pictures(1))
    inputs |= {"blocks": blocks(*settings), "trim_latents": trim, "cfg": 1.0, "steps": 4}
    today = ours(inputs)

    def begun_unrecognised():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Vace, "references", lambda *_: 0)
            whole = ours(inputs)
            cancelled(inputs, "RunModelCall", whole.report["window_passes"])
        return whole

    earlier = begun_unrecognised()
    assert error(earlier.samples, today.samples) > 1e-3
    (choices,) = (path for path in journals.glob("*/choices.*") if not path.with_name("undecoded").exists())
    choices.unlink()  # format 1 has none
    resumed = ours(inputs)
    assert error(resumed.samples, earlier.samples) < 1e-5
    assert resumed.report["window_passes"] < earlier.report["window_passes"]
    assert any("earlier release" in note for note in resumed.report["notes"])
    begun_unrecognised()  # in today's format, such a journal is another job's
    assert error(ours(inputs).samples, today.samples) < 1e-5


def test_frames_given_to_vace_are_not_taken_for_a_reference(vace, vae):
    given = {"control_video": pictures(9), "control_masks": torch.zeros(9, 32, 48)}
    inputs = conditioned(vace, "WanVaceToVideo", vae, length=17, **given)
    assert ours(inputs, vae=vae).video.get_components().images.shape[0] == 17


def test_vace_with_its_reference_trimmed(vace, vae):
    given = {"control_video": pictures(33), "reference_image": pictures(1, 1), "strength": 0.8}
    inputs = conditioned(vace, "WanVaceToVideo", vae, length=33, **given)
    assert assert_equals_stock(inputs, vae=vae, trim_latents=1).video.get_components().images.shape[0] == 33
    cached = [ours(inputs, pool=pool(*layout), blocks=blocks("paper", 3, 2)).samples for layout in ((2, 1), (1, 2))]
    assert error(*cached) < 1e-4


@pytest.fixture(scope="module")
def five_b(comfy_base):
    mask = torch.ones(1, 1, 11, 4, 6)
    mask[:, :, 0] = 0
    latent = {"samples": randn(1, 48, 11, 4, 6), "noise_mask": mask}
    return job(load_wan("five", heads=1, layers=2, in_dim=48, out_dim=48), latent)


def test_5b_pins_its_start_image(five_b):
    assert_equals_stock(five_b)


def test_5b_keeps_its_start_image_in_view_of_every_window(five_b):
    other = {**five_b["latent_image"], "samples": five_b["latent_image"]["samples"].clone()}
    other["samples"][:, :, 0] *= -1
    for anchor, reaches_the_end in (("auto", True), ("off", False)):
        settings = {"blocks": blocks("matched", 2, 1, anchor=anchor), "steps": 2}
        a, b = (ours(five_b, latent_image=latent, **settings).samples for latent in (five_b["latent_image"], other))
        assert error(b[:, :, 0], other["samples"][:, :, 0]) < 1e-5
        assert (error(a[:, :, -1], b[:, :, -1]) > 1e-4) == reaches_the_end


def test_5b_chains_from_clean_latents_as_ksampler_would(five_b):
    got = ours(five_b, blocks=blocks("chain", 4, 3, anchor="off", noise_mode="independent"), steps=1).samples
    mask, noise = torch.ones(1, 1, 7, 4, 6), randn(1, 48, 11, 4, 6, seed=3)[:, :, 4:]
    mask[:, :, :3] = 0
    import comfy.sample

    sides = five_b["positive"], five_b["negative"]
    start = torch.cat([got[:, :, 4:7], five_b["latent_image"]["samples"][:, :, 7:]], 2)
    with torch.inference_mode():
        expected = comfy.sample.sample(
            five_b["model"], noise, 1, 3.0, "euler", "simple", *sides, start, noise_mask=mask
        )
    assert error(got[:, :, 4:], expected) < 1e-4


@pytest.mark.newer
def test_blend_cuts_image_conditioning_as_stock_context_windows_do(small_i2v, vae):
    inputs = conditioned(
        small_i2v, "WanFirstLastFrameToVideo", vae, length=49, start_image=pictures(1), end_image=pictures(1, 1)
    )
    got = ours(inputs, blocks=blocks(noise_mode="independent", anchor="off"))
    assert error(got.samples, stock(inputs, model=context_windows(small_i2v, 6, 2, lead_in=True))) < 1e-4


@pytest.mark.parametrize(("seconds", "rounding"), [(2, 1e-6), (9, 1e-2)])
@pytest.mark.parametrize("kind", ["WanImageToVideo", "WanFirstLastFrameToVideo"])
def test_long_video_conditioning_equals_the_stock_nodes(small_i2v, vae, monkeypatch, kind, seconds, rounding):
    images = {"start_image": pictures(1)} | ({"end_image": pictures(1, 1)} if "Last" in kind else {})
    expected = conditioned(None, kind, vae, length=16 * seconds + 1, **images)
    encoded, encode = [], vae.encode
    monkeypatch.setattr(vae, "encode", lambda clip: encoded.append(len(clip)) or encode(clip))
    got = conditioned(None, "SparSPWanLongVideo", vae, seconds=seconds, **images)
    noise = expected["latent_image"]["samples"]
    assert got["latent_image"]["samples"].shape == noise.shape
    assert max(encoded) <= 81
    channels = (
        small_i2v.model.concat_cond(**each["positive"][0][1], noise=noise, device="cpu") for each in (got, expected)
    )
    assert error(*channels) < rounding
