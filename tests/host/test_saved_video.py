"""The saved picture and sound against ComfyUI's decoding nodes, and what is kept when a VAE fails."""

import pytest
import torch

from sparsp_core.weights import ram
from testkit import random_vaes
from tests.host import test_families, test_vae_decode, variants
from tests.host.kit import blocks, empty, error, job, node, ours
from tests.host.test_decoding import on_workers
from tests.host.test_drafts import stopped
from tests.host.test_with_sound import sound_of
from tests.host.variants import shown
from tests.host.with_sound import case, streams, vaes, worst


def hunyuan(latents, block=7):
    prompt, _ = test_families.hunyuan_case("text", 1, 1)
    inputs = job(test_families.model_of("hunyuan"), empty(latents, 4, 2), positive=prompt, negative=prompt)
    return inputs | {"cfg": 1.0, "steps": 1, "blocks": blocks("matched", block, 1)}


def test_hunyuans_frames_are_those_of_a_whole_decode(encoded):
    vae = test_vae_decode.tiny("hunyuan")
    with on_workers():
        got = ours(hunyuan(19), vae=vae)
    assert (len(got.report["layout"]["decoders"]), len(encoded[0]), got.report["notes"]) == (2, 3, [])
    assert (torch.cat(encoded[0]) - 255 * node("VAEDecode", vae=vae, samples=got.latent)).abs().max() < 0.53


@pytest.mark.usefixtures("journals")
def test_a_stop_keeps_a_whole_decode_of_hunyuans_finished_blocks(encoded):
    vae = test_vae_decode.tiny("hunyuan")
    early = stopped(hunyuan(19) | {"vae": vae, "blocks": blocks("chain", 3, 1)}, "RunModelCall", 3)
    assert 0 < early.report["final_frames"] < 73
    assert (torch.cat(encoded[0]) - 255 * node("VAEDecode", vae=vae, samples=early.latent)).abs().max() < 0.53


@pytest.mark.parametrize(("latents", "hooked"), [(31, False), (19, True)])
def test_a_hunyuan_video_too_large_for_that_is_stocks_tiled_decode_with_a_note(encoded, monkeypatch, latents, hooked):
    """Its pixels are kept within range, since stock fades tiles before it clamps them."""
    vae, swap = test_vae_decode.fresh("hunyuan"), ram.free_bytes()[1]
    vae.first_stage_model.decoder.conv_out.conv.weight.data *= 0.15
    if hooked:  # so that ComfyUI's process decodes
        vae.first_stage_model.decoder.register_forward_hook(lambda *_: None)
    monkeypatch.setattr(ram, "free_bytes", lambda: (10**5, swap))
    got = ours(hunyuan(latents), vae=vae)
    assert bool(got.report["layout"]["decoders"]) != hooked
    assert any("as VAE Decode (Tiled) does" in note for note in got.report["notes"])
    tiled = 255 * node("VAEDecodeTiled", vae=vae, samples=got.latent, tile_size=512)
    whole = 255 * node("VAEDecode", vae=vae, samples=got.latent)
    assert (torch.cat(encoded[0]) - tiled).abs().max() < 1.03 < 5 < (whole - tiled).abs().max()


def test_a_whole_decode_is_planned_for_and_its_memory_has_a_bound(monkeypatch):
    from sparsp_core.engine.decoding.streaming import StreamingVae
    from sparsp_core.engine.model import Model

    monkeypatch.setattr(ram, "free_bytes", lambda: (10**12, 10**12))
    video = Model(test_families.model_of("hunyuan")).long_video()

    def passing(latents):
        return (
            StreamingVae(test_vae_decode.tiny("hunyuan"), video, torch.Size([1, 16, latents, 90, 160]), 33)
            .needs(None)
            .passing
        )

    assert passing(97) >= passing(37) + 240 * 720 * 1280 * 3 * 4
    assert passing(37) > passing(98) == passing(5000)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.usefixtures("journals")
def test_a_vae_that_gives_nan_is_named_and_another_decodes_the_same_latents(small, vae, encoded, hooked):
    """A finite latent in the third block is so large that the VAE overflows."""
    latent = empty(8, 4, 2) | {"noise_mask": torch.ones(1, 1, 8, 1, 1)}
    latent["samples"][:, :, 6], latent["noise_mask"][:, :, 6] = 1000, 0
    broken = random_vaes.make("wan21", 4)
    broken.first_stage_model.conv2.weight.data *= 1e36
    broken.first_stage_model.decoder.conv1.weight.data *= 1e-36
    if hooked:
        broken.first_stage_model.decoder.register_forward_hook(lambda *_: None)
    inputs = job(small, latent, steps=1, cfg=1.0, blocks=blocks("chain", 2, 1))
    got = ours(inputs, vae=broken)
    assert bool(got.report["layout"]["decoders"]) != hooked
    whole, frames = node("VAEDecode", vae=broken, samples=got.latent), torch.cat(encoded[0])
    assert whole.isnan().flatten(1).any(1).tolist() == [False] * 21 + [True] * 8
    assert (frames - 255 * whole.nan_to_num()).abs().max() < 0.53
    (note,) = (note for note in got.report["notes"] if "NaN" in note)
    assert note.startswith("vae gave NaN or infinite values, first at 1.3 s")
    assert note in shown()["text"]
    again = ours(inputs, vae=vae)
    unsampled = "Nothing was sampled, because an earlier run of this job had finished every block."
    assert (again.report["window_passes"], again.report["notes"]) == (0, [unsampled])
    assert torch.equal(again.samples, got.samples)


@pytest.mark.newer
@pytest.mark.usefixtures("journals")
def test_an_audio_vae_that_gives_nan_is_named_and_the_picture_is_kept(encoded, monkeypatch):
    inputs = case("ltx2", 3, steps=1, cfg=1.0, **vaes("ltx2"))
    with monkeypatch.context() as patch:
        decode = inputs["audio_vae"].decode
        patch.setattr(inputs["audio_vae"], "decode", lambda latents: torch.nan * decode(latents))
        got = ours(inputs)
    assert "audio_vae gave NaN" in got.report["notes"][0]
    assert got.report["notes"][0] in shown()["text"]
    picture = node("VAEDecode", vae=inputs["vae"], samples={"samples": streams(got.samples)[0]})
    assert error(encoded[0][0] / 255, picture) < 0.01
    again = ours(inputs)
    assert (again.report["window_passes"], worst(again.samples, got.samples)) == (0, 0)
    assert sound_of(again.video.get_stream_source()).std() > 1e-3


@pytest.mark.newer
def test_h3s_loud_sound_is_saved_at_the_level_of_vae_decode_audio(monkeypatch):
    """The audio VAE's hiss, which no codec keeps, is made the swell of a tone."""
    variants.extra("audio")
    inputs = case("minimax", 37, steps=1, cfg=1.0, blocks=blocks("auto", 10, 7), **vaes("minimax"))

    def decode(latents):
        tone = torch.sin(torch.arange(800) * torch.pi / 40)
        swell = (0.6 * latents.std(1, keepdim=True).mean(2)).clamp(max=0.9)
        return (swell[..., None] * tone).flatten(2).expand(-1, 2, -1).movedim(1, -1).clone()

    monkeypatch.setattr(inputs["audio_vae"], "decode", decode)
    got = ours(inputs)
    assert decode(streams(got.samples)[1]).std() > 0.35
    expected = node("VAEDecodeAudio", samples=got.latent, vae=inputs["audio_vae"])["waveform"][0]
    for saved in sound_of(got.video.get_stream_source()), got.video.get_components().audio["waveform"][0]:
        assert error(saved[:, :160_000], expected[:, :160_000]) < 0.02
        assert error(saved[:, :512], expected[:, :512]) < 0.2  # the codec's own, at an onset
