"""Streamed frames against ComfyUI's whole decode."""

import json

import pytest
import torch

from scripts import random_models
from sparsp_core.host.families.wan_vae import CausalSteps
from tests.host.kit import blocks, empty, error, job, load, node, ours, randn, text


@pytest.mark.parametrize(("latents", "block", "context"), [(1, 4, 2), (2, 1, 0), (7, 1, 1), (8, 3, 2), (12, 5, 1)])
def test_n_latents_give_the_4n_minus_3_frames_of_a_whole_decode(small, vae, encoded, latents, block, context):
    got = ours(job(small, empty(latents, 4, 6, batch=2), steps=1), vae=vae, blocks=blocks("matched", block, context))
    frames = torch.cat([torch.cat(encoded[item]) for item in (0, 1)])
    assert len(frames) == 2 * (4 * latents - 3)
    assert (frames - 255 * node("VAEDecode", vae=vae, samples=got.latent)).abs().max() < 0.51
    assert got.video.get_components().images.shape == (4 * latents - 3, 32, 48, 3)


@torch.inference_mode()
def test_the_22_vae_decodes_piece_by_piece():
    from comfy.ldm.wan.vae2_2 import WanVAE

    def build(**_):
        return WanVAE(dim=8, dec_dim=8, z_dim=48, temperal_downsample=[False, True, True])

    network, latents = build(), randn(1, 48, 6, 2, 3)
    network.load_state_dict(random_models.randomised(build))
    steps = CausalSteps(network)
    pieces = [frames for part in latents.split([2, 1, 3], 2) for frames in steps.feed(part, last=False)]
    assert error(torch.cat(pieces, 2), network.decode(latents)) < 1e-5


@pytest.mark.parametrize("causal", [True, False])
def test_ltx_streams_with_overlap(encoded, causal):
    import comfy.sd

    weights, config = random_models.ltx_vae(causal)
    vae = comfy.sd.VAE(weights, metadata={"config": json.dumps(config)})
    prompt = text(1, 64, attention_mask=torch.ones(1, 7, dtype=torch.long))
    inputs = job(
        load("ltx_small", *random_models.ltx(layers=2)),
        empty(22, 2, 2, channels=128),
        positive=prompt,
        cfg=1.0,
        steps=1,
    )
    got = ours(inputs, negative=prompt, vae=vae, blocks=blocks("matched", 5, 1))
    assert [len(frames) for frames in encoded[0]] == [41, 40, 40, 40, 8]
    assert error(torch.cat(encoded[0]) / 255, node("VAEDecode", vae=vae, samples=got.latent)) < 0.003
