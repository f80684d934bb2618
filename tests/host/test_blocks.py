"""Long videos on the pool against stock context windows and the plain statement of each mode."""

import itertools

import pytest
import torch

from sparsp_core.blocks.noise import coordinated_order
from sparsp_core.planner.blocks import BlockSettings
from sparsp_core.planner.windows import plan_windows
from tests.host import plain
from tests.host.kit import blocks, context_windows, empty, error, job, load_wan, node, ours, pool, randn, stock

INDEPENDENT = {"noise_mode": "independent", "lead_in": False}


def steps_of(model, count, cfg):
    sigmas = node("BasicScheduler", model=model, scheduler="simple", steps=count)
    return [(model, cfg, *pair) for pair in itertools.pairwise(sigmas)]


def plainly(inputs, mode, *sizes, steps=None, noise=None, **more):
    noise = randn(*inputs["latent_image"]["samples"].shape, seed=inputs["seed"]) if noise is None else noise
    texts = [inputs[side][0][0] for side in ("positive", "negative")]
    return plain.sample(
        steps or steps_of(inputs["model"], inputs["steps"], inputs["cfg"]), texts, noise, mode, *sizes, **more
    )


@pytest.mark.parametrize("layout", [(2, 1), (1, 2)])
@pytest.mark.parametrize(
    ("mode", "lookahead", "anchor"),
    [
        ("paper", 2, "off"),
        ("paper", 0, "on"),
        ("matched", 3, "on"),
        ("matched", 0, "off"),
        ("chain", 0, "off"),
        ("chain", 0, "on"),
    ],
)
def test_a_mode_equals_its_plain_statement(wan, layout, mode, lookahead, anchor):
    inputs = job(wan, empty(15, 4, 6))
    settings = blocks(mode, 4, 2, lookahead_latents=lookahead, anchor=anchor, **INDEPENDENT)
    expected = plainly(inputs, mode, 4, 2, lookahead, anchor == "on")
    assert error(ours(inputs, pool=pool(*layout), blocks=settings).samples, expected) < 1e-4
    if lookahead:
        assert error(plainly(inputs, mode, 4, 2, 0, anchor == "on"), expected) > 1e-3


def test_a_batch_with_coordinated_noise_equals_the_plain_statement(small):
    inputs, settings = job(small, empty(13, batch=2)), blocks("paper", 3, 2, lookahead_latents=2)
    resolved = BlockSettings.resolve(settings, latents=13, trained=21, from_image=False, can_cache=True)
    noise = randn(2, 16, 5, 6, 10, seed=3)[:, :, coordinated_order(plan_windows(resolved, 13), 3)]
    assert error(ours(inputs, blocks=settings).samples, plainly(inputs, "paper", 3, 2, 2, noise=noise)) < 1e-4


def test_no_cache_crosses_from_one_expert_to_the_other(small):
    low = node("ModelSamplingSD3", model=load_wan("small_low", heads=1, layers=2, seed=1), shift=8.0)
    inputs = job(small, empty(14), steps=4)
    got = ours(
        inputs, low_noise_model=low, low_noise_cfg=2.0, blocks=blocks("paper", lookahead_latents=2, **INDEPENDENT)
    )
    steps = steps_of(small, 4, 3.0)[:2] + steps_of(low, 4, 2.0)[2:]
    assert error(got.samples, plainly(inputs, "paper", 4, 2, 2, steps=steps)) < 1e-4


@pytest.mark.parametrize(("mode", "anchor"), [("matched", "on"), ("matched", "off"), ("chain", "off"), ("chain", "on")])
def test_image_conditioning_is_cut_to_each_window(small_i2v, vae, mode, anchor, monkeypatch):
    from sparsp_core.sampling.film import Shot

    # Latents that are not sampled yet hold whatever the memory held.
    monkeypatch.setattr(Shot, "begin", lambda shot, begin=Shot.begin: (shot.rows.fill_(torch.nan), begin(shot)))
    inputs = job(small_i2v, None)
    sides = {side: inputs[side] for side in ("positive", "negative")}
    made = node(
        "WanImageToVideo", **sides, vae=vae, width=48, height=32, length=49, start_image=randn(1, 32, 48, 3).sigmoid()
    )
    inputs |= dict(zip(("positive", "negative", "latent_image"), made, strict=True))
    whole = small_i2v.model.process_latent_in(made[0][0][1]["concat_latent_image"])

    def pictures(latents, finished):
        images, known = whole[:, :, latents], torch.tensor(latents) == 0
        if mode == "chain" and finished.shape[2] and anchor == "on":  # as Stable Video Infinity 2 Pro has it
            images[:, :, 1:] = 0
            images[:, :, 1:3] = finished[:, :, 1:]
        elif mode == "chain" and finished.shape[2]:
            images[:, :, :2], known[:2] = finished, True
        return torch.cat([known.float()[:, None, None].expand(1, 4, -1, 4, 6), images], 1)

    got = ours(inputs, blocks=blocks(mode, anchor=anchor, **INDEPENDENT))
    assert error(got.samples, plainly(inputs, mode, 4, 2, anchor=anchor == "on", pictures=pictures)) < 1e-4


@pytest.mark.parametrize(("latents", "block", "context"), [(7, 4, 2), (13, 3, 3), (12, 5, 0), (17, 5, 4)])
def test_blend_equals_stock_context_windows_at_any_length(small, latents, block, context):
    inputs = job(small, empty(latents), sampler_name="uni_pc" if context else "euler")
    expected = stock(inputs, model=context_windows(small, block + context, context))
    assert error(ours(inputs, blocks=blocks("blend", block, context, **INDEPENDENT)).samples, expected) < 1e-4


def test_blend_with_anchor_equals_its_plain_statement(small):
    inputs = job(small, empty(11), cfg=1.0)
    x, text = randn(1, 16, 11, 6, 10, seed=3), inputs["positive"][0][0]
    weights = torch.tensor([1, 2, 3, 3, 2, 1.0]).view(-1, 1, 1)
    for _, _, sigma, next_sigma in steps_of(small, 3, 1.0):
        total, mass = torch.zeros_like(x), torch.zeros(11, 1, 1)
        for start in (0, 4, 5):
            window = x[:, :, [*[0][: start > 0], *range(start, start + 6)]]
            with torch.inference_mode():
                velocity = small.model.diffusion_model(window, 1000 * sigma[None], text, transformer_options={})
            total[:, :, start : start + 6] += velocity[:, :, -6:] * weights
            mass[start : start + 6] += weights
        x = x + (next_sigma - sigma) * total / mass
    got = ours(inputs, blocks=blocks(anchor="on", **INDEPENDENT))
    assert error(got.samples, small.model.process_latent_out(x)) < 1e-4


def test_video_to_video_with_a_mask_equals_stock_context_windows(small):
    mask = (randn(1, 1, 13, 6, 10, seed=5) > 0).float()
    inputs = job(small, {"samples": randn(1, 16, 13, 6, 10), "noise_mask": mask}, denoise=0.6)
    got = ours(inputs, blocks=blocks(**INDEPENDENT)).samples
    assert error(got, stock(inputs, model=context_windows(small, 6, 2))) < 1e-4
    assert error(got * (1 - mask), inputs["latent_image"]["samples"] * (1 - mask)) < 1e-4


def test_a_timeline_changes_the_prompt_where_it_says(small):
    inputs, settings = job(small, empty(12), cfg=1.0, steps=1), blocks("blend", 4, 0, **INDEPENDENT)
    first, second = inputs["positive"], inputs["negative"]
    timeline = node("SparSPPromptTimeline", previous=first, conditioning=second, start_seconds=1.25, fade_seconds=1.0)
    a, b, got = (ours(inputs, positive=prompt, blocks=settings).samples for prompt in (first, second, timeline))
    share = torch.tensor([0, 0, 0, 0, 0, 0, 0.25, 0.5, 0.75, 1, 1, 1]).view(-1, 1, 1)  # a latent is a quarter second
    assert error(got, torch.lerp(a, b, share)) < 1e-5
    assert error(a, b) > 0.01


@pytest.mark.parametrize("mode", ["blend", "paper", "matched", "chain"])
def test_a_continued_video_keeps_its_beginning_and_follows_from_it(small, vae, mode):
    inputs, given = job(small, empty(16)), [{"samples": randn(1, 16, 7, 6, 10, seed=seed)} for seed in (0, 1)]
    a, b = (ours(inputs, continue_from=beginning, blocks=blocks(mode), vae=vae) for beginning in given)
    assert torch.equal(a.samples[:, :, :7], given[0]["samples"])
    assert error(a.samples[:, :, 7:9], b.samples[:, :, 7:9]) > 1e-3
    assert a.video.get_components().images.shape[0] == 61
