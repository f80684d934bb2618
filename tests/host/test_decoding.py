"""Streamed frames against ComfyUI's whole decode."""

import contextlib
from unittest import mock

import pytest
import torch

from sparsp_core.models.wan.vae import CausalSteps
from sparsp_core.planner import layout
from testkit import random_models
from tests.host import test_vae_decode, with_sound
from tests.host.kit import blocks, empty, error, job, load, node, ours, pool, randn, text


@contextlib.contextmanager
def on_workers(together=True):
    """Two equal workers are timed as faster `together` or alone, and ComfyUI's process may not decode."""
    import comfy.sd

    from sparsp_core.engine.decoding.parallel_vae import ParallelVae

    with (
        mock.patch.object(ParallelVae, "seconds", return_value=(0, 100) if together else (100, 0)),
        mock.patch.object(layout, "relative", return_value=[1, 1]),
        mock.patch.object(comfy.sd.VAE, "decode", lambda *_: pytest.fail("sampling waited for the host's VAE")),
    ):
        yield


@pytest.mark.parametrize(("latents", "block", "context"), [(1, 4, 2), (2, 1, 0), (7, 1, 1), (8, 3, 2), (12, 5, 1)])
def test_n_latents_give_the_4n_minus_3_frames_of_a_whole_decode(small, vae, encoded, latents, block, context):
    inputs, together = job(small, empty(latents, 4, 6, batch=2), steps=1), latents != 8
    with on_workers(together):
        got = ours(
            inputs, vae=vae, blocks=blocks("matched", block, context), pool=pool(1, 2) if latents == 2 else pool(2)
        )
    assert len(got.report["layout"]["decoders"]) == 1 + together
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
def test_ltx_streams_with_its_cache_or_else_with_overlap(encoded, causal):
    vae = test_vae_decode.tiny("ltx", causal_decoder=causal)
    prompt = text(1, 64, attention_mask=torch.ones(1, 7, dtype=torch.long))
    inputs = job(
        load("ltx_small", *random_models.ltx(layers=2)),
        empty(22, 4, 2, channels=128),
        positive=prompt,
        cfg=1.0,
        steps=1,
    )
    with on_workers():
        got = ours(inputs, negative=prompt, vae=vae, blocks=blocks("matched", 5, 1))
    assert len(got.report["layout"]["decoders"]) == 2
    assert [len(frames) for frames in encoded[0]] == [41, 40, 40, 40, 8]
    frames, whole = torch.cat(encoded[0]), node("VAEDecode", vae=vae, samples=got.latent)
    assert error(frames / 255, whole) < 0.003
    if causal or hasattr(vae.first_stage_model.decoder, "run_up"):
        assert (frames - 255 * whole).abs().max() < 0.53


@pytest.mark.newer
def test_h3_streams_the_frames_of_a_whole_decode(encoded):
    vae = test_vae_decode.tiny("minimax")
    with on_workers():
        got = ours(with_sound.case("minimax", 37, steps=1), vae=vae, blocks=blocks("auto", 10, 7))
    assert (len(got.report["layout"]["decoders"]), len(encoded[0])) == (2, 3)
    assert (torch.cat(encoded[0]) - 255 * node("VAEDecode", vae=vae, samples=got.latent)).abs().max() < 0.53


def test_a_vae_that_workers_cannot_run_streams_from_the_host_with_a_note(small, encoded):
    vae = test_vae_decode.hooked()
    got = ours(job(small, empty(5, 4, 2), steps=1), vae=vae, blocks=blocks("matched", 2, 1))
    assert got.report["layout"]["decoders"] == []
    assert any("changed by another node" in note and "sampling waits" in note for note in got.report["notes"])
    assert (torch.cat(encoded[0]) - 255 * node("VAEDecode", vae=vae, samples=got.latent)).abs().max() < 0.53
