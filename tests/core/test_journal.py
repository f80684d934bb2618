"""The journal's files, its size, and resuming from it, with a made-up model."""

import errno
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsp_core.blocks import checkpoint
from sparsp_core.planner.blocks import BlockSettings
from sparsp_core.planner.windows import plan_windows
from sparsp_core.storage import journal_files
from sparsp_core.storage.journal import Journal
from tests.core.test_plan import plans
from tests.core.toy_queue import multistep, run

BLEND = BlockSettings(context_mode="blend", block_latents=4, context_latents=2)
PLAN = plan_windows(BLEND.resolve(latents=14, trained=7, from_image=False, can_cache=False), 14)


@pytest.fixture(autouse=True)
def _no_flushing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def whole(tmp_path, steps=12, **more):
    return run(PLAN, Journal(tmp_path, "whole"), steps, **more)[0]


@given(st.integers(0, 10**4), st.binary(max_size=6), st.booleans())
def test_a_journal_file_reads_right_or_not_at_all(where, junk, torn):
    latents = torch.arange(24.0).view(1, 2, 3, 2, 2)
    with tempfile.TemporaryDirectory() as root:
        journal = Journal(Path(root), "job")
        journal.save_block(0, latents, 4)
        data = (path := journal.folder / "block-0.safetensors").read_bytes()
        where %= len(data)
        path.write_bytes(damaged := data[:where] + junk + (b"" if torn else data[where + len(junk) :]))
        found = journal.block(0)
    assert (found is None and damaged != data) or (torch.equal(found[0], latents) and found[1] == 4)


def test_a_journal_of_version_1_opens(tmp_path):
    shutil.copytree(Path(__file__).with_name("journal_v1"), tmp_path / "job")
    journal = Journal(tmp_path, "job")
    assert (journal.block(0)[0].flatten().tolist(), journal.block(0)[1]) == ([0, 1, 2, 3], 4)
    assert journal.prediction(1, 2).flatten().tolist() == [4, 5]


def test_a_journal_of_version_2_resumes(tmp_path):
    shutil.copytree(Path(__file__).with_name("journal_v2"), tmp_path / "job")
    journal = Journal(tmp_path, "job")
    assert journal.choice("attention", "sparse", "sparse") == "dense"
    latents, queue = run(PLAN, journal, 12)
    assert (queue.passes, journal.notes) == (36 - 20, [])
    assert torch.allclose(latents, whole(tmp_path), atol=1e-4)


@settings(max_examples=80)
@given(plans(), st.integers(1, 7), st.sampled_from([0, 2, 1000]), st.booleans(), st.randoms(use_true_random=True))
def test_a_run_that_is_stopped_or_killed_at_any_moments_ends_in_the_same_latents(plan, steps, limit, killed, random):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "LOG_LIMIT", limit)
        root, job = Path(name), {"plan": plan, "steps": steps, "switch": random.randint(1, 8)}
        expected, first = run(journal=Journal(root, "whole"), **job)
        for stop_after in (random.randrange(first.passes), random.randrange(first.passes), None):
            with pytest.MonkeyPatch.context() as dying:
                if killed:  # it has no time to write anything on its way out
                    write = checkpoint.CheckpointPolicy.write
                    dying.setattr(
                        checkpoint.CheckpointPolicy, "write", lambda *args, leaving=False, w=write: leaving or w(*args)
                    )
                journal = Journal(root, "job")
                latents, _ = run(journal=journal, stages=random.randint(1, 4), stop_after=stop_after, **job)
            assert not journal.notes
        assert torch.equal(latents, expected)


def test_a_stop_repeats_no_finished_pass_and_a_crash_a_few_rounds(tmp_path):
    def as_a_crash_leaves_it():
        shutil.rmtree(tmp_path / "crashed", ignore_errors=True)
        if (tmp_path / "job").exists():
            shutil.copytree(tmp_path / "job", tmp_path / "crashed")

    run(PLAN, Journal(tmp_path, "job"), 40, stop_after=100, watch=as_a_crash_leaves_it)
    assert run(PLAN, Journal(tmp_path, "job"), 40)[1].passes == 20
    assert 20 <= run(PLAN, Journal(tmp_path, "crashed"), 40)[1].passes <= 20 + 3 * len(PLAN.windows)


def test_any_damaged_file_of_a_checkpoint_costs_only_time(tmp_path):
    expected = whole(tmp_path)
    run(PLAN, Journal(tmp_path, "intact"), 12, stop_after=20)
    names = [path.name for path in (tmp_path / "intact").iterdir()]
    assert "checkpoint.safetensors" in names
    for name in names:
        path = shutil.copytree(tmp_path / "intact", tmp_path / name) / name
        path.write_bytes(path.read_bytes()[:-9] + b"123456789")
        assert torch.equal(run(PLAN, Journal(tmp_path, name), 12)[0], expected)


def test_the_checkpoint_of_a_sampler_that_was_since_rewritten_is_not_used(tmp_path):
    def rewritten(x, predict, steps):
        return multistep(x, lambda *args: predict(*args).neg().neg(), steps)

    run(PLAN, Journal(tmp_path, "job"), 12, stop_after=20)
    latents, queue = run(PLAN, journal := Journal(tmp_path, "job"), 12, method=rewritten)
    assert (torch.equal(latents, whole(tmp_path)), queue.passes) == (True, 36)
    assert "checkpoint could not be used" in journal.notes[0]


def test_a_sampler_that_computes_in_numpy_keeps_its_log(tmp_path):
    def in_numpy(x, predict, steps):
        return multistep(x, lambda *args: torch.from_numpy(predict(*args).numpy() * 0.9), steps)

    run(PLAN, journal := Journal(tmp_path, "job"), 12, method=in_numpy, stop_after=30)
    assert "may grow large" in journal.notes[0]
    latents, queue = run(PLAN, Journal(tmp_path, "job"), 12, method=in_numpy)
    assert (torch.equal(latents, whole(tmp_path, method=in_numpy)), queue.passes) == (True, 6)


@pytest.mark.parametrize("writes", [0, 5, 25])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_fails_gives_one_note_and_keeps_what_it_had(tmp_path, monkeypatch, code, writes):
    expected, write, room = whole(tmp_path), journal_files.write, iter(range(writes))

    def failing(*args, **options):
        if next(room, None) is None:
            raise OSError(code, os.strerror(code))
        write(*args, **options)

    monkeypatch.setattr(journal_files, "write", failing)
    journal = Journal(tmp_path, "job")
    assert torch.equal(run(PLAN, journal, 12)[0], expected)
    (note,) = journal.notes
    assert os.strerror(code) in note
    latents, queue = run(PLAN, Journal(tmp_path, "job"), 12)
    assert torch.equal(latents, expected)
    assert queue.passes <= 36 - min(writes, 10)


def test_the_log_leaves_the_last_of_the_disk_to_the_blocks_and_the_video(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    (journal := Journal(tmp_path, "job")).folder.mkdir()
    journal.spared_bytes = 10**8
    run(PLAN, journal, 2)
    assert "nearly full" in journal.notes[0]
    assert {path.stem for path in journal.folder.iterdir()} == {f"block-{b}" for b in range(len(PLAN.blocks))}


def test_blocks_that_met_a_full_disk_are_written_once_there_is_room(tmp_path, monkeypatch):
    with monkeypatch.context() as full:
        full.setattr(journal_files, "write", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
        latents, _ = run(PLAN, journal := Journal(tmp_path, "job"), 12)
    journal.keep_only_blocks()
    again, queue = run(PLAN, Journal(tmp_path, "job"), 12)
    assert (journal.complete, queue.passes, torch.equal(again, latents)) == (True, 0, True)


def test_a_choice_is_kept_from_the_first_content_on(tmp_path):
    assert Journal(tmp_path, "job").choice("attention", "unused", "sparse") == "unused"
    journal = Journal(tmp_path, "job")
    assert journal.choice("attention", "dense", "sparse") == "dense"
    assert not journal.folder.exists()
    journal.save_pass(0, 0, torch.zeros(2))
    for later in (journal, Journal(tmp_path, "job")):
        assert later.choice("attention", "other", "sparse") == "dense"
        assert later.choice("newer", "made", "released") == "released"
    (journal.folder / "choices.safetensors").write_bytes(b"torn")
    journal = Journal(tmp_path, "job")
    assert journal.choice("attention", "other", "sparse") == "other"
    assert journal.prediction(0, 0) is None
