"""A disk that is full before a run, or fills during one."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from sparsp_core import files
from sparsp_core.errors import InputError
from sparsp_core.storage import journal_files
from sparsp_core.video import mp4
from tests.host.faults import before, cancel, cancelled
from tests.host.kit import blocks, empty, job, ours

pytestmark = pytest.mark.usefixtures("journals")
WRITERS = {"journal": (journal_files, "write"), "segments": (mp4, "write_segment"), "video": (mp4, "_mux")}


@pytest.fixture
def inputs(small):
    return job(small, empty(9, 4, 4), blocks=blocks("blend", 2, 1), steps=2)


@pytest.fixture
def disk(monkeypatch):
    """The writers in `full` fail until a status says that the run waits, and then `when_told` is called."""
    from sparsp_core.ui.progress import Progress

    disk = SimpleNamespace(full=set(), states=[], when_told=lambda: disk.full.clear())

    def refusing(name, write):
        def refuse(*args, **options):
            if name in disk.full:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(*args, **options)

        return refuse

    def send(_, event, body):
        if event == "sparsp.status":
            disk.states.append(body)
            if "is full" in body["text"]:
                disk.when_told()

    for name, (module, function) in WRITERS.items():
        monkeypatch.setattr(module, function, refusing(name, getattr(module, function)))
    monkeypatch.setattr(Progress, "_send", send)
    return disk


def test_a_job_that_cannot_fit_is_refused_before_sampling_and_told_what_could_go(inputs, vae, journals, monkeypatch):
    cancelled(inputs | {"seed": 9}, "RunModelCall", 9)
    (other,) = journals.iterdir()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    sampled = before("RunModelCall", 1, lambda *_: pytest.fail("it sampled"))
    with sampled, pytest.raises(InputError, match=f"only 1.0 MB free.*the largest are {other.name[:8]}"):
        ours(inputs, vae=vae)
    assert list(journals.iterdir()) == [other]


@pytest.mark.parametrize("full", [{"segments"}, {"video"}, set(WRITERS)])
def test_a_disk_that_fills_holds_the_video_until_there_is_room(inputs, vae, disk, full):
    expected = ours(inputs, vae=vae)
    with before("RunModelCall", 3, lambda *_: disk.full.update(full)):
        got = ours(inputs, vae=vae)
    assert not disk.full
    assert got.report["window_passes"] == expected.report["window_passes"]
    assert torch.equal(*(run.video.get_components().images for run in (got, expected)))
    noted = [state["phase"] for state in disk.states if "could not be written" in str(state.get("notes"))]
    assert noted[:1] == ["sampling"] * ("journal" in full)


def test_latents_that_get_no_video_wait_for_room_in_the_journal(inputs, vae, disk):
    disk.full.add("journal")
    ours(inputs)
    assert ours(inputs, vae=vae).report["window_passes"] == 0


@pytest.mark.parametrize("full", ["segments", "video"])
def test_cancel_ends_the_wait_and_keeps_the_blocks(small, vae, disk, full):
    import comfy.model_management

    inputs, disk.when_told = job(small, empty(3), vae=vae), cancel
    disk.full.add(full)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        ours(inputs)
    disk.full.clear()
    comfy.model_management.interrupt_current_processing(False)
    assert ours(inputs).report["window_passes"] == 0


def test_the_video_is_on_the_disk_before_its_journal_goes(inputs, vae, journals, monkeypatch):
    flushed, flush = {}, files.flush

    def watched(path):
        flushed[path.stat().st_ino] = len(list(journals.glob("*/block-*")))
        flush(path)

    monkeypatch.setattr(files, "flush", watched)
    got = ours(inputs, vae=vae)
    assert flushed[os.stat(got.video.get_stream_source()).st_ino] == got.report["blocks"]  # noqa: PTH116
    assert not list(journals.iterdir())
