"""LTX-2 and MiniMax H3 in the SparSP samplers, against stock nodes, in both streams."""

import av
import numpy as np
import pytest
import torch

from sparsp_core.blocks import checkpoint
from sparsp_core.errors import InputError
from tests.host import variants, with_sound
from tests.host.kit import blocks, context_windows, empty, error, job, node, ours, pool, randn, stock, text
from tests.host.test_drafts import stopped
from tests.host.test_families import nested
from tests.host.variants import shown
from tests.host.with_sound import (
    FAMILIES,
    case,
    noise_of,
    stock_clip,
    streams,
    vaes,
    with_h3_guide,
    with_ltx_guide,
    worst,
)

pytestmark = pytest.mark.newer
SHORT = {"ltx2": {"block": 4, "context": 2}, "minimax": {"block": 10, "context": 7}}
LENGTH = {"ltx2": 14, "minimax": 37}


def cut(family, mode="auto", **more):
    return blocks(mode, **SHORT[family], **more)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sampler", ["euler", "dpmpp_2s_ancestral"])
def test_one_block_is_stocks_clip(family, sampler):
    inputs = case(family, 7, sampler_name=sampler)
    inputs = (
        with_ltx_guide(inputs, 17, strength=0.6)
        if family == "ltx2"
        else with_h3_guide(inputs, 9, randn(1, 24, 1, 4, 4))
    )
    for layout in (2, 1), (1, 2):
        assert worst(ours(inputs, pool=pool(*layout)).samples, stock(inputs)) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_custom_sampler_two_experts_and_a_step_cache(family):
    inputs = case(family, 7, steps=4)
    cached = node("EasyCache", model=inputs["model"], reuse_threshold=3.0, start_percent=0.0, end_percent=1.0)
    assert worst(ours(inputs | {"model": cached}).samples, stock(inputs, model=cached)) < 1e-4
    given = {name: inputs[name] for name in ("model", "positive", "negative", "latent_image", "cfg")}
    given |= {"noise": node("RandomNoise", noise_seed=3), "sampler": node("KSamplerSelect", sampler_name="euler")}
    given["sigmas"] = node("BasicScheduler", model=inputs["model"], scheduler="simple", steps=4)
    assert worst(ours(given, "SparSPSamplerCustom", low_noise_model=inputs["model"]).samples, stock(inputs)) < 1e-4


@pytest.mark.parametrize("fps", [24, 25])
def test_ltx2s_blend_equals_stock_context_windows(fps):
    inputs = case("ltx2", 13, fps)
    picture, sound = streams(inputs["latent_image"]["samples"])
    masks = [torch.ones(1, 1, *part.shape[2:]) for part in (picture, sound)]
    masks[0][:, :, 0], masks[1][:, :, 20:60] = 0, 0
    inputs["latent_image"] = {
        "samples": nested(randn(*picture.shape), randn(*sound.shape)),
        "noise_mask": nested(*masks),
    }
    got = ours(inputs, blocks=cut("ltx2", "blend", noise_mode="independent", lead_in=False, anchor="off"))
    assert worst(got.samples, stock(inputs, model=context_windows(inputs["model"], 6, 2))) < 1e-4


def test_with_a_lead_in_every_window_of_ltx2_hears_the_frames_that_it_sees(monkeypatch):
    """Each stream is given, and holds its own times. The model takes a window's first latent for a single frame."""
    from sparsp_core.engine.patch_sync import PatchSync

    inputs, seen, items = case("ltx2", 30, fps=24, cfg=1.0, steps=1), [], PatchSync.items
    parts = streams(inputs["latent_image"]["samples"])
    parts[0] += (8 * torch.arange(30.0) / 24).view(-1, 1, 1)
    parts[1] += (torch.arange(parts[1].shape[2]) / 25).view(-1, 1)
    masks = [torch.zeros_like(part) for part in parts]
    masks[0][..., -1, -1] = 1  # or no window would be sampled
    inputs["latent_image"]["noise_mask"] = nested(*masks)
    monkeypatch.setattr(PatchSync, "items", lambda *args: seen.append(args[2]["x"]) or items(*args))
    ours(inputs, blocks=cut("ltx2"))
    assert len(seen) == 7
    for picture, sound in seen:
        assert abs(picture[0, 0, 0, 0, 0] - sound[0, 0, 0, 0]) <= 1 / 25
        assert abs(sound.shape[2] - (8 * picture.shape[2] - 7) / 24 * 25) <= 1


def test_ltx2s_chain_equals_stock_clips_with_the_end_pinned():
    inputs = case("ltx2", 10, fps=25)
    got = ours(inputs, blocks=cut("ltx2", "chain", noise_mode="independent"))
    noise = noise_of(inputs)
    video = [torch.zeros_like(part) for part in noise]
    for start, new, stop in (0, 0, 6), (4, 6, 10):
        spans = slice(start, stop), slice(8 * start, 8 * stop - 7)
        pinned = (new - start, max(0, 8 * (new - start) - 7))
        known = [part[:, :, span] for part, span in zip(video, spans, strict=True)]
        masks = [torch.ones_like(part) for part in known]
        masks[0][:, :, : pinned[0]] = masks[1][:, :, : pinned[1]] = 0
        clip = stock_clip(inputs, [part[:, :, span] for part, span in zip(noise, spans, strict=True)], known, masks)
        for part, made in zip(known, clip, strict=True):
            part.copy_(made)
    assert worst(got.samples, nested(*video)) < 1e-4


def test_h3s_chain_equals_stock_clips_that_go_on_from_a_guide():
    """The workflow's own guides, a picture and a sound, belong to the second clip. Its reference goes to all."""
    picture, speech = randn(1, 24, 1, 4, 4, seed=4), randn(1, 32, 2, 9, seed=5)
    plain = case("minimax", 37, cfg=1.0)
    plain["positive"][0][1]["minimax_refs"] = [
        {"kind": "image", "latent_h": 2, "latent_w": 4, "latent": randn(1, 24, 1, 2, 4)}
    ]
    inputs = with_h3_guide(with_h3_guide(plain, 70, picture), 60, sound=speech)
    got = ours(inputs, pool=pool(1, 2), blocks=cut("minimax", noise_mode="independent"))
    assert got.report["settings"]["context_mode"] == "chain"
    noise = noise_of(inputs)
    video = [torch.zeros_like(part) for part in noise]
    for clip in range(3):  # of 56 frames, of which the first 22 are the end of the clip before
        first, joined, last = (round((34 * clip + frame) * 40 / 24) for frame in (0, 22, 56))
        known, own = (
            [seen[:, :, 10 * clip : 10 * clip + 17], heard[..., first:last]] for seen, heard in (video, noise)
        )
        masks, given = [torch.ones_like(part) for part in known], plain | {"latent_image": {"samples": nested(*known)}}
        if clip:
            masks[0][:, :, :7] = masks[1][..., : joined - first] = 0
            given = with_h3_guide(given, 0, known[0][:, :, :7].clone(), known[1][..., : joined - first].clone())
        if clip == 1:
            given = with_h3_guide(with_h3_guide(given, 70 - 34, picture), 60 - 34, sound=speech)
        for part, made in zip(known, stock_clip(given, own, known, masks), strict=True):
            part.copy_(made)
    assert worst(got.samples, nested(*video)) < 1e-4


def test_h3s_blend_is_the_weighted_mean_of_stock_clips():
    inputs = case("minimax", 27, cfg=1.0, steps=1)
    got, noise = ours(inputs, blocks=cut("minimax", "blend", noise_mode="independent")), noise_of(inputs)
    totals, masses = ([torch.zeros_like(part) for part in noise] for _ in range(2))
    for spans in ((0, 17), (0, 93)), ((10, 17), (57, 93)):
        own, total, mass = (
            [p.narrow(a, *s) for p, a, s in zip(each, (2, 3), spans, strict=True)] for each in (noise, totals, masses)
        )
        clip = stock_clip(inputs, own, [0 * part for part in own], [torch.ones_like(part) for part in own])
        for n, shape in enumerate([(-1, 1, 1), (-1,)]):
            rising = torch.arange(1.0, spans[n][1] + 1)
            weights = torch.minimum(rising, rising.flip(0)).view(shape)
            total[n] += weights * clip[n]
            mass[n] += weights
    assert worst(got.samples, nested(*map(torch.div, totals, masses))) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_a_video_is_continued_in_both_streams(family):
    mode, short = cut(family, "chain", noise_mode="independent"), {"ltx2": 6, "minimax": 17}[family]
    beginning = ours(case(family, short, seed=9)).latent
    got = streams(ours(case(family, LENGTH[family]), blocks=mode, continue_from=beginning).samples)
    other = streams(
        ours(case(family, LENGTH[family]), blocks=mode, continue_from=ours(case(family, short)).latent).samples
    )
    for axis, given, part, unlike in zip(
        (2, 2 + (family == "minimax")), streams(beginning["samples"]), got, other, strict=True
    ):
        assert torch.equal(part.narrow(axis, 0, given.shape[axis]), given)
        assert error(*(each.narrow(axis, given.shape[axis], 3) for each in (part, unlike))) > 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_a_timeline_changes_both_streams_from_its_moment_on(family):
    inputs, mode = case(family, LENGTH[family], cfg=1.0, steps=1), cut(family, "blend")
    later = [[randn(1, 5, 64, seed=7), inputs["positive"][0][1]]]
    line = node(
        "SparSPPromptTimeline", previous=inputs["positive"], conditioning=later, start_seconds=2.0, fade_seconds=0.0
    )
    got, before, after = (
        streams(ours(inputs, positive=p, blocks=mode).samples) for p in (line, inputs["positive"], later)
    )
    for n, axis, border in [(0, 2, 6), (1, 2, 43)] if family == "ltx2" else [(0, 2, 14), (1, 3, 78)]:
        early, late = zip(*(each[n].tensor_split([border], axis) for each in (got, before, after)), strict=True)
        assert max(error(early[0], early[1]), error(late[0], late[2])) < 1e-4 < 1e-3 < error(late[0], late[1])


def sound_of(path):
    with av.open(str(path)) as file:
        assert file.streams.audio[0].codec_context.name == "aac"
        return torch.from_numpy(np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], 1))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_streamed_sound_is_the_whole_decode(family, monkeypatch):
    from sparsp_core.video import aac

    variants.extra("lt_audio")
    pieces, hear = [], aac.Encoder.hear
    monkeypatch.setattr(aac.Encoder, "hear", lambda self, samples: pieces.append(samples.copy()) or hear(self, samples))
    got = ours(case(family, {"ltx2": 26, "minimax": 57}[family], steps=1), blocks=cut(family), **vaes(family))
    whole = node("LTXVAudioVAEDecode", samples=got.latent, audio_vae=vaes(family)["audio_vae"])
    expected, frames = whole["waveform"][0], got.report["final_frames"]
    pieces = [piece for piece in pieces if piece.any()]  # the drafts' silence is encoded too
    assert len(pieces) > 3
    assert error(torch.from_numpy(np.concatenate(pieces, 1))[:, : expected.shape[1]], expected) < 1e-3
    parts = got.video.get_components()
    assert (len(parts.images), parts.audio["sample_rate"]) == (frames, whole["sample_rate"])
    in_file = sound_of(got.video.get_stream_source())
    assert 0 <= in_file.shape[1] - frames / 24 * whole["sample_rate"] < aac.PACKET
    assert error(in_file[:, 2048 : expected.shape[1] - 2048], expected[:, 2048:-2048]) < 0.3  # the codec, on a hiss
    assert shown()["sound"]


def test_without_audio_vae_it_says_that_the_video_is_silent():
    got = ours(case("ltx2", 3, steps=1), vae=vaes("ltx2")["vae"])
    assert got.video.get_components().audio is None
    assert any("The video is silent" in note for note in got.report["notes"])


def test_ltx2s_second_stage_refines_a_long_video_as_stock_context_windows_do():
    first = ours(with_ltx_guide(case("ltx2", 13), 50), blocks=cut("ltx2"))
    inputs = with_ltx_guide(case("ltx2", 13), 50)
    picture, sound = node("LTXVSeparateAVLatent", av_latent=first.latent)
    positive, negative, picture = node(
        "LTXVCropGuides", positive=inputs["positive"], negative=inputs["negative"], latent=picture
    )
    larger = {"samples": torch.nn.functional.interpolate(picture["samples"], scale_factor=(1, 2, 2))}
    latent = node("LTXVConcatAVLatent", video_latent=larger, audio_latent=sound)
    inputs |= {"positive": positive, "negative": negative, "latent_image": latent, "denoise": 0.4}
    got = ours(inputs, blocks=cut("ltx2", "blend", noise_mode="independent", lead_in=False))
    assert streams(got.samples)[0].shape[2:] == (13, 4, 6)
    assert worst(got.samples, stock(inputs, model=context_windows(inputs["model"], 6, 2))) < 1e-4


def test_mistakes_are_refused_before_sampling(small):
    picture = {"samples": torch.zeros(1, 128, 14, 2, 3)}
    odd = {"samples": nested(torch.zeros(1, 24, 30, 4, 4), torch.zeros(1, 32, 2, 170))}
    for inputs, message in [
        (
            case("ltx2", 14) | {"latent_image": with_sound.with_audio(picture, 50)},
            r"4.38 s of picture.*2.00 s of sound",
        ),
        (case("minimax", 7) | {"latent_image": empty(7, channels=24)}, "latent_image has no sound"),
        (
            case("ltx2", 14, continue_from=case("ltx2", 7)["latent_image"]) | {"latent_image": picture},
            "continue_from has sound, but latent_image has none",
        ),
        (with_h3_guide(case("minimax", 37), 90, randn(1, 24, 1, 4, 6)), "a guide of 96x64 pixels.* is 64x64"),
        (case("ltx2", 7, fps=240, blocks=blocks("chain", 1, 1)), "shorter than one frame of sound"),
        (
            case("ltx2", 14) | {"latent_image": case("minimax", 7)["latent_image"]},
            "24 channels, but the model takes 128",
        ),
        (
            case("minimax", 7) | {"latent_image": case("ltx2", 7)["latent_image"]},
            "128 channels, but the model takes 24",
        ),
        (job(small, case("ltx2", 7)["latent_image"]), "a WAN21 makes no sound"),
        (job(small, empty(3), audio_vae=vaes("ltx2")["audio_vae"]), "this model makes no sound"),
        (case("ltx2", 7, audio_vae=vaes("minimax")["audio_vae"]), "not this model's audio VAE"),
        (case("ltx2", 7, audio_vae=vaes("ltx2")["vae"]), "not this model's audio VAE"),
        (case("ltx2", 7, **vaes("ltx2")) | {"fps": 30}, "fps is 30, but the sound is made for 24"),
        (case("ltx2", 14, continue_from=picture), "continue_from has no sound"),
        (case("minimax", 7, blocks=cut("minimax")) | {"latent_image": odd}, "a multiple of 5, plus 2"),
        (case("minimax", 37, blocks=cut("minimax", anchor="on")), "anchor is on"),
        (case("ltx2", 7, positive=text(1, 64, frame_rate=0)), "frame_rate of 0"),
    ]:
        with pytest.raises(InputError, match=message):
            ours(inputs)


@pytest.mark.usefixtures("journals")
@pytest.mark.parametrize("log_limit", [8, 0], ids=["log", "checkpoint"])
@pytest.mark.parametrize("family", FAMILIES)
def test_stop_keeps_sound_and_drafts_and_a_resume_ends_as_if_unbroken(family, log_limit, monkeypatch):
    monkeypatch.setattr(checkpoint, "LOG_LIMIT", log_limit)
    inputs = case(family, {"ltx2": 22, "minimax": 47}[family], cfg=1.0, steps=3, sampler_name="dpmpp_2m")
    inputs |= {"blocks": cut(family), **vaes(family)}
    expected = ours(inputs)
    early = stopped(inputs, "RunModelCall", expected.report["window_passes"] * 3 // 4)
    final, draft = early.report["final_frames"], early.report["draft_frames"]
    assert final and draft
    picture, sound = streams(early.latent["samples"])
    assert torch.allclose(picture, streams(expected.samples)[0][:, :, : picture.shape[2]], atol=1e-4)
    assert sound.shape[2 + (family == "minimax")] == round(final / 24 * {"ltx2": 25, "minimax": 40}[family])
    kept, rate = sound_of(early.kept[0]), early.video.get_components().audio["sample_rate"]
    assert kept[:, : final * rate // 24].std() > 1e-3
    assert not kept[:, final * rate // 24 + 4096 :].any()
    assert 0 <= kept.shape[1] - (final + draft) * rate / 24 < 1024
    resumed = ours(inputs)
    assert resumed.report["window_passes"] < expected.report["window_passes"] / 2
    assert worst(resumed.samples, expected.samples) < 1e-4
    assert error(*(sound_of(run.video.get_stream_source()) for run in (resumed, expected))) < 0.1
