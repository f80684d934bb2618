"""Long videos from the Wan variants and Hunyuan, against stock context windows or the stock nodes' own extension."""

import pytest
import torch

from sparsp_core.errors import InputError
from tests.host import test_families, variants
from tests.host.kit import blocks, context_windows, error, job, node, ours, pool, stock, text
from tests.host.variants import Encoder, case, frames, with_noise, with_values

INDEPENDENT = {"noise_mode": "independent"}


def noise_for(inputs):
    import comfy.sample

    return comfy.sample.prepare_noise(inputs["latent_image"]["samples"], inputs["seed"])


def anchored_windows(model):
    """Each window is given the video's first latent in the place of its lead-in."""
    settings = {"context_length": 6, "context_overlap": 2, "context_schedule": "standard_static", "dim": 2}
    settings |= {"cond_retain_index_list": "0", "latent_retain_index_list": "0", "causal_window_fix": True}
    return node("ContextWindowsManual", model=model, fuse_method="pyramid", freenoise=False, **settings)


@pytest.mark.parametrize("name", variants.named("camera", "s2v", "animate", "animate2", "scail2", "hunyuan15"))
def test_one_block_is_stocks_clip(name):
    assert error(ours(case(name)).samples, stock(case(name))) < 1e-4


@pytest.mark.newer
@pytest.mark.parametrize("name", ["camera", "scail2", "hunyuan15"])
def test_blend_equals_stock_context_windows(name):
    inputs = case(name, length=53)
    got = ours(inputs, blocks=blocks(anchor="off", **INDEPENDENT))
    assert error(got.samples, stock(inputs, model=context_windows(inputs["model"], 6, 2, lead_in=True))) < 1e-4


@pytest.mark.newer
@pytest.mark.parametrize("name", ["animate", "animate2", "hunyuan15"])
def test_an_anchor_equals_stock_context_windows_that_retain_the_first_latent(name):
    inputs = case(name, length=49 + 4 * (name == "hunyuan15"))
    got = ours(inputs, blocks=blocks("auto", **INDEPENDENT))
    assert error(got.samples, stock(inputs, model=anchored_windows(inputs["model"]))) < 1e-4


@pytest.mark.newer
def test_animates_faces_are_cut_as_stock_cuts_them(monkeypatch):
    """Only what the model is given is compared, since its face encoder takes seconds for each frame."""
    from sparsp_core.engine.patch_sync import PatchSync

    faces = torch.arange(49.0).view(1, 1, -1, 1, 1).expand(1, 3, -1, 1, 1)
    inputs, given, items = (
        with_values(case("animate", length=49), face_video_pixels=faces) | {"steps": 1},
        [],
        PatchSync.items,
    )

    def without_faces(call):
        given.append(call.pop("face_pixel_values").flatten().unique().tolist())
        return call

    def wrapper(run, call):
        return run(call["input"], call["timestep"], **without_faces(call["c"]))

    model = anchored_windows(inputs["model"])
    model.set_model_unet_function_wrapper(wrapper)
    stock(inputs, model=model)
    monkeypatch.setattr(PatchSync, "items", lambda self, model, call: items(self, model, without_faces(call)))
    ours(inputs, blocks=blocks())
    assert sorted(given[3:]) == given[:3]
    assert [(seen[0], seen[-1]) for seen in given[:3]] == [(0, 19), (12, 35), (28, 48)]


def test_hunyuan_by_blocks_equals_stock_context_windows():
    prompt, latent = test_families.hunyuan_case("text", 10, 2)
    inputs = job(test_families.model_of("hunyuan"), latent, positive=prompt, negative=prompt, cfg=1.0)
    got = ours(inputs, blocks=blocks(lead_in=False, **INDEPENDENT))
    assert error(got.samples, stock(inputs, model=context_windows(inputs["model"], 6, 2))) < 1e-4


@pytest.mark.newer
def test_hunyuans_start_image_reaches_every_window():
    prompt, latent = test_families.hunyuan_case("image", 10, 2)
    inputs = job(test_families.model_of("hunyuan"), latent, positive=prompt, negative=prompt, cfg=1.0)
    got = ours(inputs, blocks=blocks(**INDEPENDENT))
    assert error(got.samples, stock(inputs, model=anchored_windows(inputs["model"]))) < 1e-4


def test_s2v_equals_the_stock_nodes_extension():
    given = {"audio_encoder_output": variants.speech(4, 25, 1024, 1), "ref_image": frames(1, 1), "vae": Encoder()}
    inputs = case("s2v", length=49, control_video=None, ref_motion=None)
    got, noise = ours(inputs, blocks=blocks("auto", 4, -1, **INDEPENDENT)), noise_for(inputs)
    video = with_noise(case("s2v", length=17, control_video=None, ref_motion=None), noise[:, :, :5])
    for start in 5, 9:
        prompts = {"positive": text(1), "negative": text(2)}
        made = node("WanSoundImageToVideoExtend", **prompts, **given, length=13, video_latent={"samples": video})
        clip = inputs | dict(zip(("positive", "negative", "latent_image"), made, strict=True))
        video = torch.cat([video, with_noise(clip, noise[:, :, start : start + 4])], 2)
    assert error(got.samples, video) < 1e-4


@pytest.mark.newer
def test_scail_2_in_chain_equals_the_stock_nodes_extension():
    """Stock gets its last latents back where it would decode and encode them."""
    inputs = case("scail2", length=37, pose_video_mask=None)
    got, noise = ours(inputs, blocks=blocks("chain", 4, -1, **INDEPENDENT)), noise_for(inputs)
    whole = {"pose_video": frames(37, 1), "pose_video_mask": None}
    video = with_noise(case("scail2", length=21, **whole), noise[:, :, :6])

    class Returning(Encoder):
        def encode(self, pixels):
            return video[:, :, -2:] if len(pixels) == 5 else super().encode(pixels)

    later = case("scail2", length=21, **whole, previous_frames=frames(21, 1), video_frame_offset=21, vae=Returning())
    assert error(got.samples, torch.cat([video, with_noise(later, noise[:, :, 4:])[:, :, 2:]], 2)) < 1e-4


def test_a_pose_that_ends_early_leaves_the_rest_free_and_the_reference_is_not_in_the_video(vae, encoded):
    inputs = case("animate", length=49)
    pose = inputs["positive"][0][1]["pose_video_latent"]
    short, whole = (
        ours(with_values(inputs, pose_video_latent=p), blocks=blocks("chain"), vae=v)
        for p, v in ((pose[:, :, :5], vae), (pose, None))
    )
    assert error(short.samples[:, :, :6], whole.samples[:, :, :6]) < 1e-6 < 1e-3 < error(short.samples, whole.samples)
    assert sum(map(len, encoded[0])) == 49


def test_what_cannot_be_long_is_refused():
    with pytest.raises(InputError, match=r"WAN21_HuMo.*SparSP Model"):
        ours(case("humo"))
    with pytest.raises(InputError, match="noise_augmentation, which cannot be cut"):
        ours(case("hunyuan15_upscaler"), blocks=blocks(block=2, context=1))
    with pytest.raises(InputError, match="camera_conditions of 3 latents, but latent_image has 5"):
        ours(with_values(case("camera"), camera_conditions=torch.zeros(1, 24, 3, 96, 128)), pool=pool(2))
