"""Films: shots, edits, takes, redoing a range, keyframes and held colours."""

import dataclasses
import random
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from sparsp_core.errors import InputError
from sparsp_core.planner import planner
from sparsp_core.storage import jobs, takes
from sparsp_core.video.frames import to_bytes
from testkit import random_models, random_vaes, toy_clips
from testkit.toy_measures import track
from tests.host import with_sound
from tests.host.kit import blocks, devices, empty, error, job, load_wan, node, ours, pool, randn, stock, text, with_lora
from tests.host.with_sound import streams

EDIT_LIST = "sparsp_edit_list"


@pytest.fixture(autouse=True)
def _as_in_a_prompt():
    with torch.inference_mode():
        yield


@pytest.fixture(autouse=True)
def _no_shots_from_other_tests(comfy_base):
    from sparsp_core.ui.output import journal_root

    shutil.rmtree(jobs.shots_root(journal_root()), ignore_errors=True)


def shot(inputs, join="cut", **more):
    return {
        "positive": inputs["positive"],
        "latent": inputs["latent_image"],
        "seed": inputs["seed"],
        "join": join,
    } | more


def film(first, *shots, **more):
    chained = None
    for each in shots:
        chained = node("SparSPShot", **each, previous=chained)
    return ours(first, shots=chained, **{"pool": node("SparSPPool", devices=devices(2))} | more)


def clips(model, *lengths, **size):
    return [job(model, empty(latents, **size), positive=text(10 + n), seed=n) for n, latents in enumerate(lengths)]


def load_take(made):
    file = made.report["takes"][0]
    return node("SparSPLoadTake", take=f"{file['subfolder']}/{file['filename']} [{file['type']}]")


def redo(latent, start, end):
    return node("SparSPRedo", samples=latent, start_seconds=start, end_seconds=end)


def changed(new, old, axis=2):
    return (new != old).movedim(axis, 0).flatten(1).any(1).nonzero()[:, 0].tolist()


def toy(name="sparsp_toy_wan"):
    return node("UNETLoader", unet_name=f"{name}.safetensors")


def toy_job(seconds, vae, name="sparsp_toy_wan", prompt=None, **more):
    positive, negative = prompt or node("SparSPToyPrompt")
    size = {"vae": vae, "width": 64, "height": 64, "seconds": seconds}
    positive, negative, latent = node("SparSPWanLongVideo", positive=positive, negative=negative, **size, **more)
    return job(
        toy(name),
        latent,
        positive=positive,
        negative=negative,
        steps=4,
        cfg=1.0,
        pool=node("SparSPPool", devices=devices(1)),
    )


def tracked(inputs, samples):
    return track(inputs["model"].model.process_latent_in(samples))


def test_cut_shots_are_ksamplers_clips_in_one_file_and_run_side_by_side(small, vae, encoded, monkeypatch):
    """The lanes are forced, since for so small a model all layouts are within the timing's noise."""
    monkeypatch.setattr(planner, "_with_lanes", lambda _, __, layout, ___: [dataclasses.replace(layout, lanes=2)])
    first, *rest = each = clips(small, 3, 5, 2, 4)
    made, alone = film(first, *map(shot, rest), vae=vae, pool=pool(1, 2)), [stock(inputs) for inputs in each]
    assert max(map(error, made.samples.split([3, 5, 2, 4], 2), alone)) < 1e-4
    frames = torch.cat([vae.decode(own)[0] for own in made.samples.split([3, 5, 2, 4], 2)]).cpu()
    assert (torch.cat(encoded[0]).int() - to_bytes(frames).int()).abs().max() <= 1
    assert (node("SparSPVAEDecode", samples=made.latent, vae=vae).cpu() - frames).abs().max() < 1e-3
    assert made.video.get_components().images.shape[0] == 9 + 17 + 5 + 13
    assert (made.report["cuts"], made.report["window_passes"]) == ([9, 26, 31], 4 * 3)
    assert (made.report["layout"]["lanes"], made.report["traffic"]["ring_bytes"]) == (2, 0)
    assert all(worker["compute_s"] > 0 for worker in made.report["workers"])


def test_shots_in_half_precision_are_ksamplers_clips_up_to_its_rounding(small):
    first, second = each = clips(node("ModelComputeDtype", model=small, dtype="bf16"), 3, 4)
    assert error(film(first, shot(second)).samples, torch.cat([stock(inputs) for inputs in each], 2)) < 2e-2


def test_an_edit_samples_that_shot_and_those_that_continue_from_it_and_a_new_order_nothing(small):
    a, b, c, d = clips(small, 3, 4, 3, 5)
    before = film(a, shot(b), shot(c, "continue"), shot(d))
    assert before.report["window_passes"] == 4 * 3
    edited = film(a, shot(b, seed=99), shot(c, "continue"), shot(d))
    assert (edited.report["window_passes"], changed(edited.samples, before.samples)) == (2 * 3, list(range(3, 9)))
    turned = film(d, shot(a), shot(b), shot(c, "continue"))
    assert turned.report["window_passes"] == 0
    assert torch.equal(turned.samples, before.samples.roll(5, 2))


def test_shots_may_have_their_own_loras_and_the_same_shot_may_come_twice(small, vae):
    styled = with_lora(small, random_models.wan(heads=1, layers=2), 4)
    a, b, c = clips(small, 3, 3, 3)
    made = film(a, shot(b, model=styled), shot(c, "continue"), shot(a), vae=vae)
    expected = torch.cat([stock(a), stock(b, model=styled), stock(a)], 2)
    assert error(made.samples[:, :, [0, 1, 2, 3, 4, 5, 8, 9, 10]], expected) < 1e-4
    assert (made.report["window_passes"], made.report["final_frames"]) == (4 * 3, 9 + 17 + 9)


def test_a_shot_without_a_negative_gets_the_samplers_with_its_own_start_image(small_i2v, vae):
    def from_image(seed, length):
        given = {"positive": text(seed), "negative": text(2), "vae": vae, "width": 80, "height": 48, "length": length}
        positive, negative, latent = node(
            "WanImageToVideo", **given, start_image=randn(1, 48, 80, 3, seed=seed).sigmoid()
        )
        return job(small_i2v, latent, positive=positive, negative=negative, seed=seed)

    first, second = from_image(5, 9), from_image(6, 13)
    made = film(first, shot(second), shot(from_image(7, 17), "continue"))
    assert error(made.samples[:, :, 3:7], stock(second)) < 1e-4
    assert made.samples.shape[2] == 3 + 4 + 4


def test_a_shot_continues_as_chain_does(small):
    first, second = clips(small, 6, 5)
    settings = blocks("chain", 4, 2)
    made = film(first, shot(second, "continue"), blocks=settings)
    end = {"samples": made.samples[:, :, 4:6]}
    assert (
        error(made.samples[:, :, 4:], ours(second, latent_image=empty(6), continue_from=end, blocks=settings).samples)
        < 1e-4
    )


@pytest.mark.parametrize(
    ("latent", "message"),
    [
        (empty(3, height=8), "Shot 2: Its size is 80x64"),
        (empty(3) | {"sparsp_fps": 24}, "Shot 2: Its frame rate is 24"),
    ],
)
def test_shots_that_differ_are_refused_by_name(small, latent, message):
    first, second = clips(small, 3, 3)
    with pytest.raises(InputError, match=message):
        film(first, shot(second, latent=latent))


def test_a_film_that_fails_goes_on_from_its_shots_journals(small, monkeypatch):
    from sparsp_core.sampling.output_buffer import OutputBuffer
    from sparsp_core.ui.output import journal_root

    first, *rest = each = clips(small, 3, 4, 5)
    with monkeypatch.context() as patch:
        patch.setattr(OutputBuffer, "finished", lambda *_: 1 / 0)
        with pytest.raises(RuntimeError, match="are safe"):
            film(first, *map(shot, rest))
    listed = jobs.listed(journal_root())[0].to_json()
    assert (listed["blocks"], listed["finished_blocks"]) == (3, 1)
    made = film(first, *map(shot, rest))
    assert made.report["window_passes"] <= 2 * 3
    assert error(made.samples, torch.cat([stock(inputs) for inputs in each], 2)) < 1e-4
    for stored in jobs.listed(journal_root()):
        stored.remove()
    jobs.forget_shots(journal_root(), most_bytes=20 << 20)
    assert len(jobs.listed(jobs.shots_root(journal_root()))) == 2


@pytest.mark.parametrize("fault", ["lost worker", "stop"])
def test_a_fault_in_a_films_second_scene_costs_no_frame(small, vae, encoded, monkeypatch, fault):
    from sparsp_core.engine import pools
    from sparsp_core.ui.progress import StreamProgress

    a, b, c, d = clips(small, 3, 14, 9, 3)
    shots, announce = (shot(b), shot(c, "continue"), shot(d)), StreamProgress.segment
    more = {"vae": vae, "blocks": blocks("chain", 4, 2, hold_colour=1.0)}

    def announced(progress, segment):
        announce(progress, segment)
        if segment.index == 1:
            progress.stop() if fault == "stop" else workers[0].kill()

    ours(a, pool=node("SparSPPool", devices=devices(2)))
    workers = next(iter(pools.warm_pools())).pool.processes
    with monkeypatch.context() as patch:
        patch.setattr(StreamProgress, "segment", announced)
        made = film(a, *shots, **more)
    shown = torch.cat(encoded.pop(0))
    whole = film(a, *shots, **more)
    assert made.report["complete"] or fault == "stop"
    assert len(shown) == made.report["final_frames"] > 9
    assert (shown.int() - torch.cat(encoded[0])[: len(shown)].int()).abs().max() <= 1
    assert error(made.samples, whole.samples[:, :, : made.samples.shape[2]]) < 1e-4


@pytest.mark.newer
@pytest.mark.parametrize(("family", "latents", "frames"), [("ltx2", 7, (49, 48)), ("minimax", 12, (39, 34))])
def test_a_film_with_sound_keeps_it_in_step_and_a_redo_changes_both(family, latents, frames):
    a, b, c = (with_sound.case(family, latents, seed=seed) for seed in range(3))
    shots, vaes = (shot(b), shot(c, "continue")), with_sound.vaes(family)
    made = film(a, *shots, **vaes, fps=24)
    (picture, sound), axis, per_second = (
        streams(made.samples),
        2 + (family == "minimax"),
        40 if family == "minimax" else 25,
    )
    alone = streams(stock(b))
    assert error(picture[:, :, latents : 2 * latents], alone[0]) < 1e-4
    assert error(sound.narrow(axis, alone[1].shape[axis], alone[1].shape[axis]), alone[1]) < 1e-4
    with av.open(made.video.get_stream_source()) as file:
        heard, rate = np.concatenate([f.to_ndarray()[0] for f in file.decode(audio=0)]), file.streams.audio[0].rate
    seconds = (2 * frames[0] + frames[1]) / 24
    assert made.report["final_frames"] / 24 == seconds == pytest.approx(len(heard) / rate, abs=0.07)
    assert sound.shape[axis] == pytest.approx(seconds * per_second, abs=1)
    assert min(piece.std() for piece in np.array_split(heard, 12)) > 1e-3
    take = load_take(made)
    assert all(map(torch.equal, streams(take["samples"]), (picture, sound)))
    again = film(a | {"latent_image": redo(take, seconds - 1, seconds - 0.6)}, shots[0], shots[1] | {"seed": 9}, **vaes)
    seen, heard = changed(streams(again.samples)[0], picture), changed(streams(again.samples)[1], sound, axis)
    assert 2 * latents <= seen[0] <= seen[-1] < picture.shape[2] - 1
    assert (
        seconds - 1.4
        < heard[0] / per_second
        <= seconds - 0.95
        < seconds - 0.65
        <= heard[-1] / per_second
        < seconds - 0.2
    )


@pytest.mark.newer
@pytest.mark.parametrize(("family", "latents", "fps"), [("ltx2", 121, 24), ("minimax", 287, 24)])
def test_four_of_forty_seconds_with_sound_take_a_quarter_of_the_passes(family, latents, fps):
    inputs = with_sound.case(family, latents, fps, cfg=1.0, steps=1)
    made = ours(inputs)
    again = ours(inputs, latent_image=redo(made.latent, 19, 23), seed=8)
    assert 0 < 4 * again.report["window_passes"] <= made.report["window_passes"]
    seen = changed(streams(again.samples)[0], streams(made.samples)[0])
    assert 0.44 * latents < seen[0] < 0.48 * latents < 0.56 * latents < seen[-1] < 0.59 * latents


def test_a_take_gives_the_latent_back_and_extends_a_film_at_its_cuts(small, vae, tmp_path):
    first, second = clips(small, 3, 4)
    made = film(first, shot(second), vae=vae, fps=12)
    take = load_take(made)
    assert torch.equal(take.pop("samples"), made.samples)
    assert take == {key: value for key, value in made.latent.items() if key != "samples"}
    longer = ours(second, latent_image=empty(10), continue_from=load_take(made), vae=vae)
    assert torch.equal(longer.samples[:, :, :7], made.samples)
    assert (longer.report["cuts"], longer.report["final_frames"], longer.report["settings"]["fps"]) == ([9], 34, 12)
    made.video.save_to(str(tmp_path / "saved.mp4"))
    assert torch.equal(takes.read(tmp_path / "saved.take")[0][0], made.samples.cpu())
    assert not ours(first, vae=vae, keep_take=False).report["takes"]


def test_holding_the_colours_of_an_extension_leaves_the_earlier_scenes_as_they_were(small):
    first, second = clips(small, 12, 4)
    made = film(first, shot(second))
    longer = ours(second, latent_image=empty(20), continue_from=made.latent, blocks=blocks(hold_colour=1.0))
    assert torch.equal(longer.samples[:, :, :16], made.samples)


def test_a_released_take_opens_and_other_files_get_a_clear_error(comfy_base):
    (folder := comfy_base / "input").mkdir(exist_ok=True)
    content = Path(__file__).with_name("take_v1.take").read_bytes()
    (folder / "old.take").write_bytes(content)
    take = node("SparSPLoadTake", take="old.take")
    assert torch.equal(take["samples"], torch.arange(320.0).view(1, 16, 5, 2, 2))
    assert [scene["latents"] for scene in take[EDIT_LIST]["scenes"]] == [2, 3]
    random_models.save({"weight": torch.ones(1)}, folder / "model.take")
    wrong = {"cut": content[:-9], "flipped": content[:-1] + b"?", "text": b"hello", "empty": b""}
    for name, data in (wrong | {"later": content.replace(b'version\\": 1', b'version\\": 7')}).items():
        (folder / f"{name}.take").write_bytes(data)
    messages = dict.fromkeys(wrong, "is damaged") | {"later": "later SparSP", "model": "not a take"}
    takes.write(comfy_base / "outside.take", [take["samples"]], {}, {})
    for name, message in (messages | {"../outside": "no take", "missing": "no take"}).items():
        with pytest.raises(InputError, match=message):
            node("SparSPLoadTake", take=f"{name}.take")


@pytest.mark.parametrize(("mode", "start"), [("blend", 17.1), ("chain", 13.1), ("blend", 0), ("blend", 36.1)])
def test_a_redo_samples_a_quarter_keeps_the_rest_and_joins_at_both_ends(vae, mode, start):
    inputs = toy_job(40, vae) | {"blocks": node("SparSPBlocks", context_mode=mode)}
    made = ours(inputs)
    again = ours(inputs, latent_image=redo(made.latent, start, start + 4), seed=77)
    free = changed(again.samples, made.samples)
    first, last = int(16 * start), int(np.ceil(16 * (start + 4))) - 1  # frames
    assert free == list(range((first + 3) // 4, min(160, (last + 3) // 4) + 1))
    assert 4 * again.report["window_passes"] <= made.report["window_passes"]
    assert "noise_mask" not in again.latent
    old, new = (tracked(inputs, each.samples)[0][0].diff(dim=0).abs().mean(1) for each in (made, again))
    assert new[[max(0, free[0] - 1), min(free[-1], len(new) - 1)]].max() <= 1.5 * old.max()


def masked_stock(inputs, again, **more):
    """What stock makes of a redo's latent and mask, with the guides of `inputs` behind them."""
    guided, length = inputs["latent_image"], again["samples"].shape[2]
    mask = guided["noise_mask"][:, :, length:].expand(-1, -1, -1, *again["samples"].shape[3:])
    latent = {"samples": torch.cat([again["samples"], guided["samples"][:, :, length:]], 2)}
    latent["noise_mask"] = torch.cat([again["noise_mask"], mask], 2)
    return stock(inputs, latent_image=latent, **more)[:, :, :length]


@pytest.mark.parametrize("which", [0, 1])
def test_a_redo_of_a_take_follows_each_shots_own_guides_at_their_strength(which, monkeypatch):
    from sparsp_core.blocks import colour

    monkeypatch.setattr(colour, "match_ends", lambda *_: None)
    each = [with_sound.with_ltx_guide(with_sound.case("ltx", 5, seed=n), 17, strength=0.7, seed=n) for n in range(2)]
    vaes = {"vae": with_sound.vaes("ltx")["vae"]}
    marked = redo(load_take(film(each[0], shot(each[1]), **vaes)), (33 * which + 10) / 24, (33 * which + 24) / 24)
    again = film(each[0] | {"latent_image": marked}, shot(each[1]), **vaes)
    own = {key: marked[key].split(5, 2)[which] for key in ("samples", "noise_mask")}
    assert error(again.samples.split(5, 2)[which], masked_stock(each[which], own)) < 1e-4
    assert changed(again.samples, marked["samples"]) == [5 * which + 2, 5 * which + 3]
    assert torch.equal(load_take(again)["sparsp_guides"][:, :-1], each[0]["latent_image"]["samples"][:, :, 5:])
    with pytest.raises(InputError, match="Shot 1: positive has other guides"):
        film(with_sound.with_ltx_guide(each[0], 9) | {"latent_image": redo(again.latent, 0, 1)}, shot(each[1]))


def test_a_redo_across_continuing_shots_has_each_ones_prompt_at_its_time(small):
    first, second = clips(small, 5, 5)
    marked = redo(film(first, shot(second, "continue")).latent, 0.7, 1.5)
    again = film(first | {"latent_image": marked}, shot(second, "continue", seed=first["seed"]))
    both = node(
        "SparSPPromptTimeline",
        conditioning=second["positive"],
        previous=first["positive"],
        start_seconds=17 / 16,
        fade_seconds=0,
    )
    assert error(again.samples, ours(first, positive=both, latent_image=marked).samples) < 1e-4
    assert error(again.samples, ours(first, latent_image=marked).samples) > 1e-3


@pytest.mark.parametrize("family", ["ltx", pytest.param("ltx2", marks=pytest.mark.newer)])
@pytest.mark.parametrize("latents", [4, 12])
def test_a_redo_across_continuing_shots_follows_the_guides_of_both(family, latents):
    def shots(*seeds):
        places = zip((8 * latents - 15, 9), seeds, strict=True)
        return [with_sound.with_ltx_guide(with_sound.case(family, latents), at, seed=seed) for at, seed in places]

    def redone(first, second, guides):
        given = marked | {"sparsp_guides": guides}
        return streams(film(first | {"latent_image": given}, shot(second, "continue"), blocks=mode).samples)[0]

    (first, second), mode = shots(1, 2), blocks("blend", 8, 2)
    made = film(first, shot(second, "continue"), blocks=mode)
    marked, guides = redo(made.latent, (8 * latents - 20) / 24, (8 * latents + 4) / 24), made.latent["sparsp_guides"]
    again, other_first = redone(first, second, guides), torch.cat([-guides[:, :-1], guides[:, -1:]], 1)
    assert changed(again, streams(made.samples)[0]) == list(range(latents - 2, latents + 2))
    assert error(again, redone(first, second, other_first)) > 1e-4 < error(again, redone(*shots(1, 3), guides))


def test_a_redo_keeps_a_start_image_and_a_keyframe_that_the_mask_held(small, vae):
    mask = torch.ones(1, 1, 9, 1, 1)
    mask[:, :, [0, 4]] = 0
    first, second = clips(small, 3, 9)
    second["latent_image"] = {"samples": randn(*second["latent_image"]["samples"].shape), "noise_mask": mask}
    made = film(first, shot(second), vae=vae)
    for seed in (8, 9):
        old = load_take(made)
        made = film(first | {"latent_image": redo(old, 9 / 16, 30 / 16)}, shot(second, seed=seed), vae=vae)
        assert changed(made.samples, old["samples"]) == [4, 5, 6, 8]


def test_any_mask_spares_the_windows_that_it_keeps_and_changes_no_result(small, monkeypatch):
    from sparsp_core.sampling.job import VideoJob

    mask = torch.zeros(1, 1, 22, 6, 10)
    mask[:, :, 9:11] = 1
    inputs = job(small, {"samples": randn(1, 16, 22, 6, 10), "noise_mask": mask}, blocks=blocks())
    spared = ours(inputs)
    monkeypatch.setattr(VideoJob, "kept_windows", set())
    every = ours(inputs)
    assert (spared.report["window_passes"], every.report["window_passes"]) == (2 * 3, 5 * 3)
    assert error(spared.samples, every.samples) < 1e-5


@pytest.mark.parametrize(("start", "end"), [(3, 3), (9, 10), (float("nan"), 1)])
def test_a_range_outside_the_video_is_refused(start, end):
    with pytest.raises(InputError, match="the video's end at 1\\.06 s"):
        redo(empty(5), start, end)


def test_a_keyframe_at_the_end_is_stocks_last_frame_and_one_in_the_middle_is_as_if_encoded_whole(vae, small):
    image, size = randn(1, 32, 32, 3).sigmoid(), {"vae": vae, "width": 32, "height": 32, "length": 129}
    prompts = {"positive": text(1), "negative": text(2)}
    theirs = node("WanFirstLastFrameToVideo", **prompts, **size, end_image=image)[0][0][1]
    given = prompts | {"latent": empty(33, 4, 4), "vae": vae, "image": image}
    own = node("SparSPKeyframe", **given, seconds=8)[1][0][1]
    assert torch.equal(own["concat_mask"], theirs["concat_mask"])
    assert error(own["concat_latent_image"], theirs["concat_latent_image"].cpu()) < 1e-2
    clip = torch.full((129, 32, 32, 3), 0.5)
    clip[66] = image[0]
    positive, negative, latent = node("SparSPKeyframe", **given, seconds=66 / 16)
    assert error(positive[0][1]["concat_latent_image"], vae.encode(clip).cpu()) < 1e-2
    assert (positive[0][1]["concat_mask"][0, :, :, 0, 0].T.flatten() == 0).nonzero().tolist() == [[66 + 3]]
    with pytest.raises(InputError, match="takes no pictures"):
        ours(job(small, latent, positive=positive, negative=negative))
    with pytest.raises(InputError, match="lasts from 0 to 8\\.00 s"):
        node("SparSPKeyframe", **given, seconds=9)


def test_a_keyframe_of_the_5b_model_is_kept_in_its_latent():
    vae, image = random_vaes.make("wan22", 8), randn(1, 32, 32, 3).sigmoid()
    given = {"positive": text(1), "negative": text(2), "vae": vae, "image": image}
    *_, latent = node("SparSPKeyframe", **given, latent=empty(40, 2, 2, channels=48), seconds=6)
    made = ours(job(load_wan("small_5b", heads=1, layers=2, in_dim=48, out_dim=48), latent, steps=1))
    assert error(made.samples[:, :, 36], vae.encode(image.expand(9, -1, -1, -1))[:, :, -1].cpu()) < 1e-5
    assert (latent["noise_mask"][0, 0, :, 0, 0] == 0).nonzero().tolist() == [[36]]


def test_a_short_clip_from_an_image_is_redone_and_a_second_stage_keeps_a_films_cuts(small, small_i2v, vae):
    size = {"vae": vae, "width": 80, "height": 48, "length": 33, "start_image": torch.ones(1, 48, 80, 3)}
    positive, negative, latent = node("WanImageToVideo", positive=text(1), negative=text(2), **size)
    made = ours(inputs := job(small_i2v, latent, positive=positive, negative=negative))
    assert changed(ours(inputs, latent_image=redo(made.latent, 0.6, 1), seed=9).samples, made.samples) == [3, 4]
    first, second = clips(small, 3, 4)
    rough = film(first, shot(second))
    refined = film(first | {"latent_image": rough.latent, "denoise": 0.5}, shot(second))
    alone = stock(second, latent_image={"samples": rough.samples[:, :, 3:]}, denoise=0.5)
    assert (error(refined.samples[:, :, 3:], alone) < 1e-4, refined.report["cuts"]) == (True, [9])


def test_hold_colour_lessens_the_drift_and_lets_a_prompt_change_the_scene(vae):
    random.seed(1)
    torch.manual_seed(1)
    image = (toy_clips.render(toy_clips.Scene("red", "circle", "right"), 1).movedim(0, -1) + 1) / 2
    inputs = toy_job(
        50, vae, "sparsp_toy_wan_i2v", node("SparSPToyPrompt", colour="any", shape="any"), start_image=image
    )

    def colours(hold, given=inputs, mode="chain"):
        return tracked(given, ours(given, blocks=node("SparSPBlocks", context_mode=mode, hold_colour=hold)).samples)[0][
            0
        ]

    loose, held = ((each[:12].mean(0) - each[-12:].mean(0)).abs().mean() for each in (colours(0), colours(1)))
    assert held < loose / 2
    red, blue = (node("SparSPToyPrompt", colour=colour) for colour in ("red", "blue"))
    timeline = node("SparSPPromptTimeline", conditioning=blue[0], previous=red[0], start_seconds=8)
    shape = colours(1, toy_job(24, vae, prompt=(timeline, red[1])), "blend")[:, 3:]
    assert (shape[4].argmax(), shape[-4].argmax()) == (0, 2)
    assert shape[-4, 2] - shape[-4, 0] > 0.4
