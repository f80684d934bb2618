"""Tiny LTX-2 and MiniMax H3 jobs of any length."""

import functools
from types import SimpleNamespace

import torch

from testkit import random_models, random_vaes
from tests.host import variants
from tests.host.kit import error, job, load, node, randn, text
from tests.host.test_families import nested

FAMILIES = ("ltx2", "minimax")


@functools.cache
def model_of(family):
    if family == "minimax":
        return load("small_minimax", random_models.minimax(heads=2, layers=2))
    weights, config = random_models.ltx(audio=family == "ltx2", heads=16, layers=2)
    config["transformer"]["causal_temporal_positioning"] = True  # as in the published models
    return load(f"small_{family}", weights, config)


@functools.cache
def vaes(family):
    picture = random_vaes.make("minimax", 64, num_layers=1) if family == "minimax" else random_vaes.make("ltx", 8)
    return {"vae": picture} | ({"audio_vae": random_vaes.for_sound(family)} if family in FAMILIES else {})


def case(family, latents, fps=24, **changes):
    """KSampler's inputs."""
    if family == "minimax":
        variants.extra("minimax_h3")
        latent = node("EmptyMiniMaxH3LatentAV", width=64, height=64, length=(latents - 2) // 5 * 17 + 5)
        prompts = {"positive": text(1, 64), "negative": text(2, 64)}
    else:
        latent = {"samples": torch.zeros(1, 128, latents, 2, 3)}
        if family == "ltx2":
            latent = with_audio(latent, round((8 * latents - 7) / fps * 25))
        values = {"frame_rate": fps} | (
            {} if family == "ltx2" else {"attention_mask": torch.ones(1, 7, dtype=torch.int64)}
        )
        prompts = {"positive": text(1, 64, **values), "negative": text(2, 64, **values)}
    return job(model_of(family), latent, **prompts | {"cfg": 2.0, "steps": 2} | changes)


def with_audio(picture, frames):
    return node("LTXVConcatAVLatent", video_latent=picture, audio_latent={"samples": torch.zeros(1, 8, frames, 16)})


def streams(samples):
    return samples.unbind() if samples.is_nested else [samples]


def worst(got, expected):
    return max(error(*pair) for pair in zip(streams(got), streams(expected), strict=True))


def giving(latent):
    """In the place of a VAE, for a stock node that is to get these latents back."""
    return SimpleNamespace(encode=lambda _: latent, downscale_index_formula=(8, 32, 32), audio_sample_rate=100)


def with_ltx_guide(inputs, frame, latents=1, strength=1.0, seed=8):
    samples = inputs["latent_image"]["samples"]
    picture, sound = (
        node("LTXVSeparateAVLatent", av_latent=inputs["latent_image"]) if samples.is_nested else (None, None)
    )
    given = {"vae": giving(randn(1, 128, latents, 2, 3, seed=seed)), "image": torch.zeros(8 * latents - 7, 64, 96, 3)}
    given |= {side: inputs[side] for side in ("positive", "negative")}
    positive, negative, latent = node(
        "LTXVAddGuide", **given, latent=picture or inputs["latent_image"], frame_idx=frame, strength=strength
    )
    latent = node("LTXVConcatAVLatent", video_latent=latent, audio_latent=sound) if sound else latent
    return inputs | {"positive": positive, "negative": negative, "latent_image": latent}


def with_h3_guide(inputs, frame, picture=None, sound=None):
    given = {"positive": inputs["positive"], "latent": inputs["latent_image"], "frame_idx": frame}
    if picture is not None:
        length = 1 if picture.shape[2] == 1 else (picture.shape[2] - 2) // 5 * 17 + 5
        given |= {"vae": giving(picture), "image": torch.zeros(length, 32, 32, 3)}
    if sound is not None:
        given |= {"audio_vae": giving(sound), "audio": {"waveform": torch.zeros(1, 2, 9), "sample_rate": 100}}
    return inputs | {"positive": node("MiniMaxH3AddGuide", **given)}


def noise_of(inputs):
    import comfy.sample

    return streams(comfy.sample.prepare_noise(inputs["latent_image"]["samples"], inputs["seed"]))


def stock_clip(inputs, noise, known, masks):
    """A stock sampling from this noise, in which the masks keep what is known."""
    latent = {"samples": nested(*known), "noise_mask": nested(*masks)}
    return streams(variants.with_noise(inputs | {"latent_image": latent}, nested(*noise)))
