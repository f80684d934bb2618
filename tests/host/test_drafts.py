"""Drafts of real runs against ComfyUI's own previewers, and what Stop and keep makes of them."""

import json
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch

from sparsp_core.errors import InputError
from sparsp_core.video import drafts, mp4
from sparsp_core.video.frames import bt709_planes
from testkit import random_models
from tests.host.faults import before
from tests.host.kit import blocks, empty, job, model_path, node, ours, pool, randn, text
from tests.host.test_previews import set_method

pytestmark = pytest.mark.usefixtures("journals")


@pytest.fixture
def shown(monkeypatch):
    """Every draft and segment in order, with time for any number of drafts."""
    from sparsp_core.ui.progress import StreamProgress

    found = []
    monkeypatch.setattr(drafts, "SHARE", 1e6)
    for name in ("draft", "segment"):
        monkeypatch.setattr(StreamProgress, name, lambda _, part: found.append(part))
    return found


def stop(*_):
    from sparsp_core.ui import progress

    assert progress.runs[""].stop()


def stopped(inputs, op, count):
    from sparsp_core.ui import progress
    from sparsp_core.ui.output import folder_paths

    with before(op, count, stop):
        latent, video, report = node("SparSPSampler", **inputs, pool=pool(2))
    files = [
        f"{folder_paths.get_output_directory()}/{file['subfolder']}/{file['filename']}"
        for file in progress.runs[""].state["with_drafts"]
    ]
    return SimpleNamespace(latent=latent, video=video, report=json.loads(report), kept=files)


def stock_pictures(form, latents):
    import latent_preview

    previewer = latent_preview.get_previewer("cpu", form)
    return np.stack([previewer.decode_latent_to_preview(latent) for latent in latents.split(1, 2)])


def test_the_colours_of_every_latent_format_are_comfyuis(monkeypatch):
    import comfy.latent_formats

    from sparsp_core.ui.previewers import colours

    set_method(monkeypatch, "latent2rgb")
    names = ["Wan21", "Wan22", "LTXV", "HunyuanVideo", "HunyuanVideo15", "Mochi", "LTXAV", "MiniMaxH3Video"]
    for form in (getattr(comfy.latent_formats, name)() for name in names if hasattr(comfy.latent_formats, name)):
        latents = randn(2, form.latent_channels, 3, 4, 5)
        assert np.abs(colours(form, latents)[1].numpy().astype(int) - stock_pictures(form, latents[1:])).max() <= 1
    assert colours(comfy.latent_formats.LatentFormat(), randn(1, 4, 3, 4, 5)).float().std() > 20  # it has no colours


@pytest.mark.parametrize(("mode", "trim"), [("auto", 1), ("blend", 0), ("paper", 7), ("matched", 2), ("chain", 0)])
def test_drafts_come_first_improve_and_span_their_segments_and_change_nothing(small, vae, shown, mode, trim):
    inputs = job(small, empty(13, 4, 4, batch=2), vae=vae, trim_latents=trim, sampler_name="euler_ancestral")
    inputs |= {} if mode == "auto" else {"blocks": blocks(mode)}
    got = ours(inputs)
    assert isinstance(shown[0], drafts.Draft)
    segments = [part for part in shown if not isinstance(part, drafts.Draft)]
    assert sum(segment.frames for segment in segments) == 2 * (4 * (13 - trim) - 3)
    for segment in segments:
        own = [part for part in shown if isinstance(part, drafts.Draft) and part.index == segment.index]
        own = [part for part in own if part.batch == segment.batch]
        assert {(part.first_frame, part.frames) for part in own} == {(segment.first_frame, segment.frames)}
        assert len(steps := [part.steps for part in own]) > 1
        assert steps == sorted(set(steps))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafts, "SHARE", -1)
        assert torch.equal(ours(inputs).samples, got.samples)


def test_the_last_draft_shows_the_result_without_what_is_trimmed(small, shown, monkeypatch):
    set_method(monkeypatch, "latent2rgb")
    got = ours(job(small, empty(3, 48, 48), steps=1, cfg=1.0), trim_latents=1)
    pictures = stock_pictures(small.model.latent_format, small.model.process_latent_in(got.samples[:, :, 1:]))
    expected = bt709_planes(torch.from_numpy(pictures) / 255)[:, : 48 * 48]
    luma = torch.from_numpy(np.stack(mp4.read_planes(shown[-1].path)))[:, : 48 * 48]
    assert (luma - expected).abs().mean() < (expected[0] - expected[1]).abs().mean() / 5


@torch.inference_mode()
def test_the_tiny_autoencoder_is_used_if_it_is_there(small, shown, monkeypatch):
    import comfy.sd
    from comfy.taesd.taehv import TAEHV

    from sparsp_core.ui import previewers

    shapes, path = TAEHV(16).state_dict(), model_path("vae_approx", "lighttaew2_1")
    weights = {name: randn(*w.shape) / w[0].numel() ** 0.5 * (w.ndim > 1) for name, w in shapes.items()}
    inputs, latents = job(small, empty(2, 8, 8), steps=8, sampler_name="euler_ancestral"), randn(1, 16, 2, 4, 6)
    expected = ours(inputs).samples
    random_models.save(weights, path)
    try:
        monkeypatch.setattr(drafts, "_WORTH_TIMING", 0)
        assert torch.equal(ours(inputs).samples, expected)
        painted = previewers.tiny_decoder(small.model.latent_format)(latents)
    finally:
        path.unlink()
    assert (mp4.size_of(shown[-1].path), len(mp4.read_planes(shown[-1].path))) == ((64, 64), 5)
    assert (
        (painted - 255 * comfy.sd.VAE(weights).decode(latents).clamp(0, 1)).abs().max() <= 0.51 < painted.float().std()
    )


def test_a_stop_before_any_prediction_keeps_a_draft_passes_nothing_on_and_resumes(small, vae):
    from comfy_execution.graph_utils import ExecutionBlocker

    inputs = job(small, empty(5, 4, 6, batch=2), vae=vae, steps=5, cfg=1.0)
    expected, result = ours(inputs), stopped(inputs, "RunModelCall", 1)
    assert all(isinstance(out, ExecutionBlocker) and out.message is None for out in (result.latent, result.video))
    assert [result.report[key] for key in ("complete", "final_frames", "draft_frames")] == [False, 0, 17]
    for file in result.kept:
        assert ("_draft_" in file, mp4.size_of(file), len(mp4.read_planes(file))) == (True, (48, 32), 17)
    resumed = ours(inputs)
    assert (len(result.kept), resumed.report["window_passes"]) == (2, 4)
    assert torch.equal(resumed.samples, expected.samples)


@pytest.mark.parametrize("while_decoding", [False, True])
def test_the_kept_video_is_the_final_frames_and_then_the_drafts(small, vae, while_decoding):
    inputs = job(small, empty(24, 4, 4), vae=vae, blocks=blocks("chain", 2, 1), cfg=1.0)
    if while_decoding:
        ours(inputs, vae=None)
    result = stopped(inputs, *(("Decode", 12) if while_decoding else ("RunModelCall", 11)))
    final, kept = mp4.read_planes(result.video.get_stream_source()), mp4.read_planes(result.kept[0])
    assert 0 < len(final) == result.report["final_frames"] < len(kept) == len(final) + result.report["draft_frames"]
    assert np.array_equal(final, kept[: len(final)])
    assert 4 * result.latent["samples"].shape[2] - 3 == (93 if while_decoding else len(final))
    with av.open(result.kept[0]) as file:
        assert file.duration / av.time_base == pytest.approx(len(kept) / 16, abs=0.01)
    assert ours(inputs).report["resumed_blocks"] == result.report["finished_blocks"]


@pytest.mark.parametrize(("start", "fade", "noted"), [(1.0, 0.0, False), (1.0, 1.0, True), (0.9, 1.0, False)])
def test_a_timeline_entry_is_noted_just_when_it_changes_nothing(small, start, fade, noted):
    inputs = job(small, empty(5, 4, 4), steps=1)
    later = node("SparSPPromptTimeline", previous=text(1), conditioning=text(5), start_seconds=start, fade_seconds=fade)
    got = ours(inputs, positive=later)
    assert torch.equal(got.samples, ours(inputs).samples) == noted
    assert any("is never used" in note for note in got.report["notes"]) == noted


@pytest.mark.parametrize(
    ("prefix", "message"),
    [
        ("%date:yyyy%/a", "Only the editor fills in"),
        ("a?b", r"cannot have '\?'"),
        ("C:/a", "inside"),
        ("../a", "inside"),
    ],
)
def test_a_prefix_is_refused_for_its_own_reason(prefix, message):
    from sparsp_core.ui.output import OutputSettings

    with pytest.raises(InputError, match=message):
        OutputSettings(filename_prefix=prefix)
