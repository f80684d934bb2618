"""SparSP Export against the stock nodes that it stands for."""

import itertools
import random
import shutil
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from PIL import Image

from sparsp_core.errors import InputError
from sparsp_core.pool.pool import Pool
from sparsp_core.video import formats
from testkit import frame_models, random_vaes, toy_clips
from tests.host import with_sound
from tests.host.kit import devices, node, ours, randn

_names = itertools.count()


@pytest.fixture(scope="module")
def latent(comfy_base):
    import comfy.latent_formats

    random.seed(0)
    torch.manual_seed(0)
    clip = toy_clips.to_latents(toy_clips.render(toy_clips.Scene("red", "circle", "right"), 7))
    return {"samples": comfy.latent_formats.Wan21().process_out(clip[None])}


@pytest.fixture
def export(comfy_base, vae):
    def run(samples, **inputs):
        usual = {"vae": vae, "format": "ffv1", "filename_prefix": f"export{next(_names)}/clip"}
        inputs = usual | {"pool": node("SparSPPool", devices=devices(2))} | inputs
        video = node("SparSPExport", samples=samples, **inputs)
        return SimpleNamespace(
            video=video, files=sorted((comfy_base / "output" / inputs["filename_prefix"]).parent.iterdir())
        )

    return run


def read(path):
    with av.open(str(path)) as file:
        return torch.from_numpy(np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])) / 255


def decoded(samples, vae):
    return node("VAEDecode", samples=samples, vae=vae).cpu()


def assert_within_a_level(got, expected):
    assert got.shape == expected.shape
    assert (got - expected.cpu()).abs().max() <= 1 / 255


def with_a_cut(latent):
    scenes = [{"latents": count, "sound": 0, "trim": 0, "shots": [0]} for count in (3, 4)]
    return latent | {"sparsp_edit_list": {"fps": 12, "scenes": scenes, "guides": 0}}


@pytest.mark.parametrize(
    ("name", "codec", "depth", "most"),
    [("h264", "h264", 8, 1), ("h265_10bit", "hevc", 10, 0.4), ("prores", "prores", 10, 0.25)],
)
def test_a_lossy_format_is_tagged_and_holds_bt709_luma(export, latent, vae, name, codec, depth, most):
    (path,) = export(latent, format=name, crf=1).files
    luma = 16 + 219 * decoded(latent, vae) @ torch.tensor([0.2126, 0.7152, 0.0722])
    with av.open(str(path)) as file:
        stream, frames = file.streams.video[0], list(file.decode(video=0))
        tags = [
            getattr(stream.codec_context, tag) for tag in ("colorspace", "color_primaries", "color_trc", "color_range")
        ]
        assert (stream.codec_context.name, stream.average_rate, tags) == (codec, 16, [1, 1, 1, 1])
    kind = np.uint8 if depth == 8 else np.uint16
    got = np.stack([np.frombuffer(frame.planes[0], kind).reshape(64, -1)[:, :64] for frame in frames])
    assert np.abs(got / 2 ** (depth - 8) - luma.numpy()).mean() < most


def test_ten_bits_keep_steps_that_eight_cannot(tmp_path):
    ramp = torch.linspace(100 / 255, 101 / 255, 64)[None, :, None].expand(64, 64, 3)
    formats.Encoding(formats.FORMATS["prores"], 64, 64, 16, 19).write_segment(tmp_path / "ramp.mov", [ramp])
    with av.open(str(tmp_path / "ramp.mov")) as file:
        assert (
            len(np.unique(np.frombuffer(next(file.decode(video=0)).planes[0], np.uint16).reshape(64, -1)[:, :64])) >= 4
        )


def test_lossless_formats_hold_stocks_frames_and_nothing_is_overwritten(export, latent, vae):
    first = export(latent, filename_prefix="twice/clip").files
    again = export(latent, filename_prefix="twice/clip", format="png", scale=1.5)
    assert [path.name for path in again.files] == ["clip_00001_.mkv", "clip_00002_"]
    assert_within_a_level(read(first[0]), stock := decoded(latent, vae))
    pictures = torch.from_numpy(np.stack([Image.open(path) for path in sorted(again.files[1].iterdir())])) / 255
    assert_within_a_level(
        pictures, node("ImageScaleBy", image=stock, upscale_method="bicubic", scale_by=1.5).clamp(0, 1)
    )
    assert again.video.get_components().images.shape == (25, 96, 96, 3)


@pytest.mark.gpu
def test_on_cards_too(export, latent, vae):
    model = frame_models.upscaler()
    expected = node("ImageUpscaleWithModel", upscale_model=model, image=decoded(latent, vae))
    assert_within_a_level(read(export(latent, upscale_model=model).files[0]), expected)


def test_both_workers_upscale_as_stock_does_and_afresh_at_each_cut(export, latent, vae, monkeypatch):
    model, workers, submit = frame_models.upscaler(), [], Pool.submit

    def watched(pool, to, request):
        workers.extend(to if type(request).__name__ == "ProcessFrames" else ())
        return submit(pool, to, request)

    monkeypatch.setattr(Pool, "submit", watched)
    (path,) = export(with_a_cut(latent), upscale_model=model).files
    stock = torch.cat([decoded({"samples": part}, vae) for part in latent["samples"].split([3, 4], 2)])
    assert_within_a_level(read(path), node("ImageUpscaleWithModel", upscale_model=model, image=stock))
    assert set(workers) == {0, 1}


@pytest.mark.newer
def test_interpolation_is_stocks_within_each_scene_and_keeps_the_duration(export, latent, vae):
    models = {"upscale_model": frame_models.upscaler(), "interp_model": frame_models.interpolator()}
    (path,), expected = export(with_a_cut(latent), frame_multiplier=3, **models).files, []
    for part in latent["samples"].split([3, 4], 2):
        large = node(
            "ImageUpscaleWithModel", upscale_model=models["upscale_model"], image=decoded({"samples": part}, vae)
        )
        expected += [
            node("FrameInterpolate", interp_model=models["interp_model"], images=large, multiplier=3),
            large[[-1, -1]],
        ]
    assert_within_a_level(read(path), torch.cat(expected))
    with av.open(str(path)) as file:
        assert file.duration / 1e6 == pytest.approx(22 / 12, abs=0.01)
        assert file.streams.video[0].guessed_rate == 36


@pytest.mark.newer
@pytest.mark.parametrize(("family", "latents"), [("ltx2", 7), ("minimax", 12)])
def test_editors_get_stocks_sound_uncompressed(export, family, latents):
    made, vaes = ours(with_sound.case(family, latents), fps=24), with_sound.vaes(family)
    (path,) = export(made.latent, **vaes).files
    frames = read(path)
    with av.open(str(path)) as file:
        codec, rate = file.streams.audio[0].codec_context.name, file.streams.audio[0].rate
        heard = np.concatenate([frame.to_ndarray().reshape(-1, 2) for frame in file.decode(audio=0)]).T / 2**31
    with torch.inference_mode():
        sound = vaes["audio_vae"].decode(made.samples.unbind()[1])[0].T
    sound = (sound / (5 * sound.std()).clamp(min=1) if family == "minimax" else sound).clamp(-1, 1).numpy()
    assert (codec, heard.shape[1]) == ("pcm_s24le", round(len(frames) / 24 * rate))
    assert np.abs(heard[:, :rate] - sound[:, :rate]).max() < 0.01 * np.abs(sound).max()
    assert_within_a_level(frames, decoded({"samples": made.samples.unbind()[0]}, vaes["vae"]))
    with av.open(str(export(made.latent, **vaes, format="h264").files[0])) as file:
        assert float(file.streams.audio[0].duration / rate) == pytest.approx(len(frames) / 24, abs=0.07)


@pytest.mark.newer
@pytest.mark.parametrize(
    ("fps", "more_sound", "expected"), [(24, 0, 24), (25, 0, 25), (50, 0, 50), (30, 1, 30), (25, 40, 25)]
)
def test_a_stock_latent_with_sound_has_the_frame_rate_that_it_was_made_for(export, fps, more_sound, expected):
    made = with_sound.with_audio({"samples": randn(1, 128, 7, 2, 3)}, round(49 / fps * 25) + more_sound)
    (path,) = export(made, **with_sound.vaes("ltx2"), format="h264").files
    with av.open(str(path)) as file:
        assert file.streams.video[0].average_rate == expected


def test_a_stock_hunyuan_latent_has_its_own_frame_rate_and_not_wans(export):
    (path,) = export({"samples": randn(1, 16, 3, 4, 4)}, vae=random_vaes.make("hunyuan", 32), format="h264").files
    with av.open(str(path)) as file:
        assert file.streams.video[0].average_rate == 24


def test_a_vae_in_half_precision_gives_stocks_frames_up_to_its_rounding(export, latent):
    half = node("VAELoader", vae_name="sparsp_toy_vae.safetensors")
    half.vae_dtype = torch.bfloat16
    with torch.inference_mode():
        half.first_stage_model.to(torch.bfloat16)
    assert (read(export(latent, vae=half).files[0]) - decoded(latent, half)).abs().mean() < 1 / 255


def test_it_goes_on_after_a_cancel(export, latent, vae, monkeypatch):
    import comfy.model_management as memory

    from sparsp_core.export import run

    written, write = [], formats.Encoding.write_segment

    def watched(encoding, path, frames):
        write(encoding, path, frames)
        written.append(path.name)
        memory.interrupt_current_processing(len(written) == 2)

    monkeypatch.setattr(run, "SEGMENT_FRAMES", 7)
    monkeypatch.setattr(formats.Encoding, "write_segment", watched)
    with pytest.raises(memory.InterruptProcessingException):
        export(latent, filename_prefix="cancelled/clip")
    (path,) = export(latent, filename_prefix="cancelled/clip").files
    assert len(written) == len(set(written)) == 4
    assert_within_a_level(read(path), decoded(latent, vae))
    assert len(read(export(latent, format="h265_10bit").files[0])) == 25


def test_a_model_that_fails_on_the_workers_runs_in_comfyui(export, latent, vae, monkeypatch):
    model = frame_models.upscaler()
    monkeypatch.setattr("sparsp_core.models.frame_models.pack", lambda _: torch.zeros(9, dtype=torch.uint8))
    expected = node("ImageUpscaleWithModel", upscale_model=model, image=decoded(latent, vae))
    assert_within_a_level(read(export(latent, upscale_model=model).files[0]), expected)


def test_what_cannot_work_is_named_before_any_worker_is_asked(export, latent, monkeypatch):
    monkeypatch.setattr(Pool, "submit", None)
    monkeypatch.setattr(av, "codecs_available", av.codecs_available - {"libx265"})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    for message, inputs in {
        "needs the encoder libx265": {"format": "h265_10bit"},
        "65x65, but h264 needs even sides": {"format": "h264", "scale": 1.02},
        "over the limit": {"scale": 1000},
        "no interp_model": {"frame_multiplier": 2},
        "inside the output folder": {"filename_prefix": "../clip"},
        r"only 0\.0 MB free": {},
    }.items():
        with pytest.raises(InputError, match=message):
            export(latent, **inputs)
    with pytest.raises(InputError, match="not a video VAE"):
        export({"samples": randn(1, 48, 2, 2, 2)})
