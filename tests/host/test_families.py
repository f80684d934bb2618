"""Each family through SparSP Model against stock, from text and from an image, with a LoRA."""

import functools

import pytest
import torch

from testkit import random_models
from tests.host import plain_attention
from tests.host.kit import (
    blocks,
    context_windows,
    empty,
    error,
    job,
    load,
    node,
    ours,
    pool,
    randn,
    stock,
    text,
    with_lora,
)


def nested(*tensors):
    from comfy.nested_tensor import NestedTensor

    return NestedTensor(tensors)


def pinned_first(samples):
    mask = torch.ones(1, 1, *samples.shape[2:])
    mask[:, :, 0] = 0
    return mask


def guided(prompt, latent):
    """A guide frame of half strength, added by the stock node."""

    class Encoder:
        downscale_index_formula = (8, 32, 32)

        def encode(self, pixels):
            return randn(1, 128, 1, *latent["samples"].shape[3:], seed=8)

    image = torch.zeros(1, 64, 64, 3)
    made = node(
        "LTXVAddGuide",
        positive=prompt,
        negative=prompt,
        vae=Encoder(),
        latent=latent,
        image=image,
        frame_idx=8,
        strength=0.5,
    )
    return made[0], made[2]


def wan_case(image, latents, rows):
    return text(1), empty(latents, 2 * rows, 14)


def hunyuan_case(image, latents, rows):
    values = {"pooled_output": randn(1, 768), "guidance": 6.0, "attention_mask": torch.tensor([[1, 1, 1, 1, 1, 0, 0]])}
    latent = {"samples": randn(1, 16, latents, 2 * rows, 14)}
    if image == "image":
        values["guiding_frame_index"], latent["noise_mask"] = 0, pinned_first(latent["samples"])
    if image == "guide":
        values["ref_latent"] = randn(1, 16, 1, 2 * rows, 14)
    return text(1, 64, **values), latent


def ltx_case(image, latents, rows, width=64):
    prompt = text(1, width, attention_mask=torch.tensor([[1, 1, 1, 1, 1, 0, 0]]))
    latent = {"samples": randn(1, 128, latents, rows, 7)}
    if image == "image":
        latent["noise_mask"] = pinned_first(latent["samples"])
    return guided(prompt, latent) if image == "guide" else (prompt, latent)


def ltx2_case(image, latents, rows):
    prompt, video = ltx_case(image, latents, rows)
    prompt = [[prompt[0][0], {k: v for k, v in prompt[0][1].items() if k != "attention_mask"}]]
    return prompt, node("LTXVConcatAVLatent", video_latent=video, audio_latent={"samples": torch.zeros(1, 8, 5, 16)})


def minimax_case(image, latents, rows):
    frames = {"text": (), "image": (0,), "guide": (0, 4)}[image]
    keyframes = [{"resolved_frame_index": at, "latent": randn(1, 24, 1, 2 * rows, 14, seed=at)} for at in frames]
    latent = {"samples": nested(torch.zeros(1, 24, latents, 2 * rows, 14), torch.zeros(1, 32, 2, 6))}
    return text(1, 64, **({"minimax_keyframes": keyframes} if keyframes else {})), latent


FAMILIES = {
    "wan": (lambda: (random_models.wan(), None), wan_case),
    "hunyuan": (lambda: (random_models.hunyuan(), None), hunyuan_case),
    "ltx": (random_models.ltx, ltx_case),
    "ltx2": (lambda: random_models.ltx(audio=True), ltx2_case),
    "minimax": (lambda: (random_models.minimax(), None), minimax_case),
}
NAMES = ["hunyuan", "ltx", *(pytest.param(name, marks=pytest.mark.newer) for name in ("ltx2", "minimax"))]


@functools.cache
def model_of(family):
    weights, config = FAMILIES[family][0]()
    return with_lora(load(family, weights, config), weights, 1, 0.5)


def sample(model, prompt, latent, cfg=2.0):
    """All the streams of a latent."""
    negative = [[-prompt[0][0], prompt[0][1]]]
    cfg = 1 if "guidance" in prompt[0][1] else cfg  # HunyuanVideo's mask takes no batch
    guider = node("CFGGuider", model=model, positive=prompt, negative=negative, cfg=cfg)
    parts = {"noise": node("RandomNoise", noise_seed=1), "sampler": node("KSamplerSelect", sampler_name="euler")}
    samples = node(
        "SamplerCustomAdvanced", **parts, guider=guider, sigmas=torch.tensor([1, 0.6, 0]), latent_image=latent
    )[0]["samples"]
    return samples.unbind() if samples.is_nested else [samples]


@pytest.mark.parametrize("family", NAMES)
@pytest.mark.parametrize("layouts", [[(1, 1)], [(2, 1), (1, 2)], [(3, 1), (1, 3)]], ids=["1", "2", "3"])
def test_dense_equals_stock(family, layouts):
    from sparsp_core.ui import progress

    others = []
    for start in ("text", "image", "guide"):
        case = FAMILIES[family][1](start, 3, 5)
        expected = sample(model_of(family), *case)
        # Each start must show in latents that it does not hold itself, or a worker could ignore it unnoticed.
        assert all(error(expected[0][:, :, 2], other) > 1e-3 for other in others), start
        others.append(expected[0][:, :, 2])
        for layout in layouts:
            for exchange in ("routed", "ulysses")[: layout[1]]:
                progress.runs.clear()
                got = sample(node("SparSPModel", model=model_of(family), pool=pool(*layout, exchange=exchange)), *case)
                used = progress.runs[""].state["report"]["layout"]
                assert (used["stages"], used["ranks"]) == layout
                assert len(got) == len(expected) == 1 + (family in ("ltx2", "minimax"))
                assert max(map(error, got, expected)) < 1e-4, (start, layout, exchange)


@pytest.mark.parametrize("family", ["wan", *NAMES])
@pytest.mark.parametrize("pattern", ["radial", "sparge", "sol"])
def test_a_pattern_equals_its_plain_definition(family, pattern):
    from sparsp_core.attention.patterns import Sparge
    from sparsp_core.attention.settings import AttentionSettings
    from sparsp_core.models.registry import adapter_of
    from sparsp_core.ui import progress

    class AlwaysChoosing(AttentionSettings):  # tokens of random weights are never alike, which would leave sparge dense
        def resolve(self, published):
            resolved = super().resolve(published)
            return (
                type(resolved)(**{**vars(resolved), "pattern": Sparge(0.5, 0.0)}) if pattern == "sparge" else resolved
            )

    model, case = model_of(family), FAMILIES[family][1]("text", 12, 6)
    settings = AlwaysChoosing(pattern=pattern, dense_steps=0, dense_layers=0)
    got = sample(node("SparSPModel", model=model, pool=pool(1, 3), attention=settings), *case, cfg=1)
    published = progress.runs[""].state["report"]["settings"]["attention"]["published_for_this_model"]
    assert published == (family == "wan" or (family, pattern) == ("hunyuan", "radial"))
    text_last = family == "hunyuan" and getattr(model.model.diffusion_model.double_blocks[0], "flipped_img_txt", False)
    resolved = settings.resolve(adapter_of(model.model).published(1)).pattern
    masked = model.clone()
    masked.model_options["transformer_options"]["optimized_attention_override"] = plain_attention.override(
        resolved, (12, 6, 7), text_last
    )
    expected = sample(masked, *case, cfg=1)
    assert max(map(error, got, expected)) < 1e-4
    assert error(sample(model, *case, cfg=1)[0], expected[0]) > 1e-3


def test_ltx_by_blocks_equals_stock_context_windows():
    prompt = ltx_case("text", 1, 1)[0]
    inputs = job(model_of("ltx"), empty(11, 2, 3, channels=128), positive=prompt, negative=prompt, cfg=1.0)
    got = ours(inputs, pool=pool(1, 3), blocks=blocks(noise_mode="independent", lead_in=False))
    assert error(got.samples, stock(inputs, model=context_windows(inputs["model"], 6, 2))) < 1e-4
