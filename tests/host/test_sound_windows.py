"""What the windows of LTX-2 and MiniMax H3 are given, at awkward lengths and sizes."""

import pytest
import torch

from sparsp_core.planner.blocks import MODES
from tests.host.faults import cancelled
from tests.host.kit import blocks, context_windows, error, node, ours, pool, randn, stock
from tests.host.test_families import nested
from tests.host.with_sound import case, noise_of, stock_clip, streams, vaes, with_audio, with_h3_guide, worst

pytestmark = pytest.mark.newer
QUICK = {"cfg": 1.0, "steps": 1}


@pytest.fixture
def calls(monkeypatch):
    """The inputs of each model call."""
    from sparsp_core.engine.patch_sync import PatchSync

    seen, items = [], PatchSync.items
    monkeypatch.setattr(PatchSync, "items", lambda *args: seen.append(args[2]) or items(*args))
    return seen


def h3_chain(inputs, given_to):
    """Two stock clips of 17 latents. `given_to(clip)` has a clip's inputs, apart from the end that it goes on from."""
    import comfy.ldm.common_dit

    noise = noise_of(inputs)
    video = [torch.zeros_like(part) for part in noise]
    for clip, (first, last) in enumerate([(0, 93), (57, 150)]):
        known, own = (
            [seen[:, :, 10 * clip : 10 * clip + 17], heard[..., first:last]] for seen, heard in (video, noise)
        )
        masks, given = [torch.ones_like(part) for part in known], given_to(clip)
        if clip:
            masks[0][:, :, :7] = masks[1][..., :36] = 0
            end = comfy.ldm.common_dit.pad_to_patch_size(known[0][:, :, :7].clone(), (1, 2, 2))
            text, values = given["positive"][0]
            guide = {"resolved_frame_index": 0, "latent": end, "audio_latent": known[1][..., :36].clone()}
            keyframes = [guide, *values.get("minimax_keyframes", ())]
            given = given | {"positive": [[text, values | {"minimax_keyframes": keyframes}]]}
        for part, made in zip(known, stock_clip(given, own, known, masks), strict=True):
            part.copy_(made)
    return nested(*video)


def chain(**more):
    return blocks("chain", 10, 7, noise_mode="independent", **more)


def test_a_guide_clip_across_a_join_equals_stock_clips_with_all_of_it():
    """The second window begins at frame 34, and its new frames at 56."""
    plain, clip = case("minimax", 27, **QUICK), randn(1, 24, 7, 4, 4, seed=4)
    guided = [with_h3_guide(plain, 51, clip[:, :, :2]), with_h3_guide(plain, 51 - 34, clip)]
    got = ours(with_h3_guide(plain, 51, clip), blocks=chain())
    assert worst(got.samples, h3_chain(plain, guided.__getitem__)) < 1e-4


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize(("latents", "block", "context"), [(112, 65, 7), (37, 5, 2), (37, 10, 7)])
def test_every_latent_of_a_guide_is_at_its_place_in_each_window_that_makes_its_frame(mode, latents, block, context):
    """The places are those that the model's own layout gives the guide in a whole clip."""
    from comfy.ldm.minimax.model import PackedLayout

    from sparsp_core.models.minimax.network import MiniMax
    from sparsp_core.planner.windows import plan_windows
    from sparsp_core.sampling import conditioning, guides

    def places(keyframes, origin=0):
        values = [value for guide in keyframes for value in guide["latent"][0, 0, :, 0, 0].tolist()]
        times = PackedLayout(0, 2, 2, 2, 1, keyframes).position_ids[: len(values), 0]
        return {value: round(0.6 * time) + origin for value, time in zip(values, times.tolist(), strict=True)}

    video, clip = MiniMax().long_video(""), torch.arange(7.0).view(1, 1, 7, 1, 1).expand(-1, -1, -1, 2, 2)
    settings = blocks(mode, block, context, lead_in=False)
    plan = plan_windows(settings.resolve(latents=latents, trained=72, from_image=False, can_cache=False), latents)
    for at in range(video.frames(latents) - 21):
        guide = [{"resolved_frame_index": at, "latent": clip}]
        whole = places(guide)
        for window in plan.windows:
            origin, frames = video.frames(window.latents[0]), conditioning.new_frames(window, video)
            got = places(guides.keyframes_in(guide, frames, origin, video), origin)
            assert {item for item in whole.items() if item[1] in frames} <= got.items() <= whole.items()
            assert all(origin <= frame < frames.stop for frame in got.values())


def test_h3_goes_on_at_a_size_that_is_no_whole_number_of_tokens():
    inputs = case("minimax", 27, **QUICK)
    inputs["latent_image"] = node("EmptyMiniMaxH3LatentAV", width=80, height=48, length=90)
    assert worst(ours(inputs, pool=pool(1, 2), blocks=chain()).samples, h3_chain(inputs, lambda _: inputs)) < 1e-4
    inputs["latent_image"] = node("EmptyMiniMaxH3LatentAV", width=80, height=32, length=39)
    got = ours(with_h3_guide(inputs, 30, randn(1, 24, 1, 2, 5)), blocks=blocks("auto", 5, 2), **vaes("minimax"))
    assert got.video.get_components().images.shape == (39, 32, 80, 3)


def with_reference(inputs, picture, sound):
    """As MiniMax H3 Reference to Video states a video with its soundtrack, and a sound alone."""
    heard = {"ref_audio_t": sound.shape[3], "audio_latent": sound}
    seen = {"latent_t": picture.shape[2], "latent_h": 2, "latent_w": 4, "latent": picture}
    references = [{"kind": "video_audio", **seen, **heard}, {"kind": "audio", **heard}]
    return inputs | {"positive": [[inputs["positive"][0][0], {"minimax_refs": references}]]}


def test_a_reference_as_long_as_the_video_equals_stock_clips_with_their_own_parts():
    plain, picture, sound = case("minimax", 27, **QUICK), randn(1, 24, 27, 2, 4), randn(1, 32, 2, 150)
    got = ours(with_reference(plain, picture, sound), blocks=chain())
    parts = [(picture[:, :, :17], sound[..., :93]), (picture[:, :, 10:], sound[..., 57:])]
    assert worst(got.samples, h3_chain(plain, lambda clip: with_reference(plain, *parts[clip]))) < 1e-4
    assert any("each window gets the part" in note for note in got.report["notes"])


@pytest.mark.parametrize(("length", "parts"), [(17, [(0, 17)] * 3), (22, [(0, 17), (10, 22), (5, 22)])])
def test_a_short_reference_goes_whole_to_all_and_one_that_has_ended_gives_its_end(calls, length, parts):
    picture = randn(1, 24, length, 2, 4)
    got = ours(with_reference(case("minimax", 37, **QUICK), picture, randn(1, 32, 2, 95)), blocks=chain())
    for call, part in zip(calls, parts, strict=True):
        reference = call["minimax_payload"]["refs"][0]
        assert torch.equal(reference["latent"], picture[:, :, slice(*part)])
        assert reference["ref_audio_t"] == 95
    assert any("longer than a window" in note for note in got.report["notes"]) == (length > 17)


@pytest.mark.usefixtures("journals")
@pytest.mark.parametrize(("given", "wrong"), [("guide", False), ("guide", True), ("reference", True)])
def test_an_earlier_releases_journal_is_used_unless_its_conditioning_was_wrong(given, wrong, monkeypatch):
    from sparsp_core.storage import migrations

    inputs = case("minimax", 37, **QUICK, blocks=chain())
    if given == "guide":
        inputs = with_h3_guide(inputs, 51 if wrong else 39, randn(1, 24, 7, 4, 4))
    else:
        inputs = with_reference(inputs, randn(1, 24, 37, 2, 4), randn(1, 32, 2, 9))
    with monkeypatch.context() as earlier:
        earlier.setattr(migrations, "discard_if_wrong", lambda *_: None)
        cancelled(inputs, "RunModelCall", 3)
    report = ours(inputs).report
    assert (report["resumed_blocks"] == 0, any("starts over" in note for note in report["notes"])) == (wrong, wrong)
    cancelled(inputs, "RunModelCall", 3)
    assert ours(inputs).report["resumed_blocks"] > 0


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize(("block", "context"), [(2, 1), (1, 0)])
def test_every_window_has_sound_when_the_given_one_ends_early(calls, mode, block, context):
    inputs, sound = case("ltx2", 4, **QUICK), randn(1, 8, 17 + context, 16)
    picture = streams(inputs["latent_image"]["samples"])[0]
    masks = nested(torch.ones_like(picture), torch.zeros_like(sound))
    inputs["latent_image"] = {"samples": nested(picture, sound), "noise_mask": masks}
    inputs["positive"][0][1]["frame_rate"] = 24 - context / 2  # at which the last latent begins after the sound
    got = ours(inputs, blocks=blocks(mode, block, context), **vaes("ltx2") if mode == "chain" else {})
    assert error(streams(got.samples)[1], sound) < 1e-5
    assert all(call["x"][1].shape[2] for call in calls)
    assert len(calls) == got.report["blocks"] > 1


def test_a_first_latent_that_is_shorter_than_a_frame_of_sound_has_one(calls):
    inputs = case("ltx2", 3, fps=60, **QUICK)
    inputs["latent_image"] = with_audio({"samples": randn(1, 128, 3, 2, 3), "noise_mask": torch.ones(1, 1, 3, 1, 1)}, 7)
    got = ours(inputs, blocks=blocks("chain", 1, 0))
    assert [call["x"][1].shape[2] for call in calls] == [1, 3, 3]
    assert streams(got.samples)[1].shape[2] == 7


def test_ltx2_makes_a_silent_video_of_a_latent_without_sound():
    short, long = (case("ltx2", n) | {"latent_image": {"samples": torch.zeros(1, 128, n, 2, 3)}} for n in (3, 10))
    got = ours(short, pool=pool(1, 2), **vaes("ltx2"))
    assert error(got.samples, stock(short)) < 1e-4
    assert got.video.get_components().audio is None
    assert any("latent_image has no sound" in note for note in got.report["notes"])
    got = ours(long, blocks=blocks("blend", 4, 2, noise_mode="independent", lead_in=False))
    assert error(got.samples, stock(long, model=context_windows(long["model"], 6, 2))) < 1e-4
