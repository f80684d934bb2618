"""Drafts' share of the time, and the estimate of what is left, on a made-up clock."""

import errno
from types import SimpleNamespace

import av
import pytest
import torch

from sparsp_core.ui.eta import Eta
from sparsp_core.video import mp4
from sparsp_core.video.drafts import Drafts


def play(folder, step_seconds, rough=0.01, fine=None, blocks=4, steps=20, size=(60, 104)):
    """Painters take so many seconds for a block of five latents. The fine one paints white."""
    run = SimpleNamespace(now=0.0, spent=0.0, seen=[], painted=[])

    def previewer(seconds, shade):
        def paint(latents):
            if isinstance(seconds, Exception):
                raise seconds
            run.now, run.spent = (
                at + seconds * latents[0, 0].numel() / (5 * size[0] * size[1]) for at in (run.now, run.spent)
            )
            return torch.full((1, latents.shape[2], *size, 3), shade, dtype=torch.uint8)

        return seconds and paint

    spans = [range(20 * block, 20 * block + 20) for block in range(blocks)]
    run.drafts = Drafts(folder, 16, spans, previewer(rough, 0), previewer(fine, 255), run.seen.append, lambda: run.now)
    for step in range(1, steps + 1):
        for block in range(blocks):
            run.drafts.predict(block, step, lambda: torch.empty(1, 1, 5, *size))
            for _ in range(4):
                run.drafts.pump(0, step_seconds * steps * blocks)
                run.now += step_seconds / 4
    run.fine = [bool(mp4.read_planes(draft.path)[0][0] > 128) for draft in run.seen]
    return run


@pytest.mark.parametrize(("step_seconds", "fine"), [(0.05, None), (0.05, 5), (1, 0.2), (10, 0.2), (10, 500)])
def test_the_first_draft_is_not_put_off_and_all_keep_to_their_share(tmp_path, step_seconds, fine):
    run = play(tmp_path, step_seconds, fine=fine)
    assert (run.seen[0].index, run.seen[0].steps) == (0, 1)
    assert {draft.index for draft in run.seen} == {0, 1, 2, 3}
    assert run.spent < 0.015 * run.now
    assert any(run.fine) == (fine == 0.2)


def test_a_fine_draft_is_only_replaced_by_a_later_fine_one(tmp_path):
    run = play(tmp_path, 4, fine=0.2)
    for index in range(4):
        own = [(fine, draft.steps) for draft, fine in zip(run.seen, run.fine, strict=True) if draft.index == index]
        assert own == sorted(own)
        assert sum(fine for fine, _ in own) > 1


def test_drafts_go_on_without_a_fine_painter_that_fails(tmp_path):
    run = play(tmp_path, 10, fine=torch.OutOfMemoryError())
    assert [draft.steps for draft in run.seen if draft.index == 3] == list(range(1, 21))


def test_a_full_disk_ends_the_drafts_and_nothing_else(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(mp4, "write_draft", fail)
    run = play(tmp_path, 10)
    assert (run.seen, run.drafts.finish(0), run.spent) == ([], [], pytest.approx(0.01))


@pytest.mark.parametrize("size", [(3, 5), (45, 80), (49, 50), (60, 104)])
def test_a_draft_of_any_size_lasts_as_long_as_its_segment_in_the_same_profile(tmp_path, size):
    (draft,) = play(tmp_path, 0.001, blocks=2, steps=3, size=size).drafts.finish(1)
    assert (draft.index, draft.first_frame, draft.frames, draft.steps) == (1, 20, 20, 3)
    with av.open(str(draft.path)) as file:
        stream = file.streams.video[0]
        assert (file.duration / av.time_base, stream.profile) == (pytest.approx(20 / 16), "High")
        assert stream.width * size[0] == stream.height * size[1]


def follow(estimate, resumed_steps=0, blocks=6, steps=20, step_seconds=1.0, decode_seconds=4.0):
    """Blocks that advance together and are then decoded in turn. It gives the true and estimated times left."""
    pace, sampling = Eta(steps, steps, [50] * blocks, estimate), (steps - resumed_steps) * step_seconds
    end, found = sampling + blocks * decode_seconds, []
    for now in (tick / 2 for tick in range(int(2 * end))):
        done = min(steps, resumed_steps + int(now / step_seconds))
        pace.see(now, [done] * blocks, max(0, int((now - sampling) / decode_seconds)))
        found.append((end - now, pace.seconds_left))
    return pace, found


@pytest.mark.parametrize("resumed_steps", [0, 15, 20])
@pytest.mark.parametrize("estimate", [15, 44, 130])
def test_the_time_left_counts_decoding_and_is_right_once_a_block_is_decoded(estimate, resumed_steps):
    pace, found = follow(estimate, resumed_steps)
    assert all(left > 0.5 for _, left in found)
    assert all(left == pytest.approx(true, abs=0.6) for true, left in found if true <= 20)
    assert pace.whole_seconds == (None if resumed_steps == 20 else pytest.approx(44, rel=0.02))
