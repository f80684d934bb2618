"""Faults, injected in each phase of a run."""

import errno
import threading

import psutil
import pytest
import torch

from sparsp_core.attention.tiles import Grid
from sparsp_core.blocks.queue import NotFiniteError
from sparsp_core.errors import WorkerError, WorkerLostError
from sparsp_core.pool import pool as pool_module
from sparsp_core.video import mp4
from testkit import random_models
from tests import forks
from tests.host.faults import before, cancelled
from tests.host.kit import blocks, empty, error, job, load, node, ours, pool, pooled, stock, text

pytestmark = pytest.mark.usefixtures("journals")


def worker_pids():
    return {child.pid for child in forks.workers_of() if "utf8" in child.cmdline()}


def kill(pool, _):
    psutil.Process(pool.processes[1].pid).kill()


def fresh_job(vae):
    """Its weights have not been sent yet."""
    return job(
        load("fresh", random_models.wan(heads=1, layers=2)), empty(20, 4, 4), vae=vae, blocks=blocks("blend", 2, 1)
    )


PHASES = {
    "loading": ("LoadModel", 2, (2, 1)),
    "sampling": ("RunModelCall", 30, (2, 1)),
    "transfer": ("RunModelCall", 30, (1, 2)),
    "decoding": ("Decode", 3, (2, 1)),
}


@pytest.mark.parametrize("phase", PHASES)
def test_after_a_cancel_the_next_job_runs_on_the_same_workers(vae, phase):
    op, count, layout = PHASES[phase]
    inputs, reference = fresh_job(vae), ours(fresh_job(vae))
    workers, threads = worker_pids(), threading.active_count()
    cancelled(inputs, op, count, pool=pool(*layout))
    assert error(ours(inputs, pool=pool(*layout)).samples, reference.samples) < 1e-4
    assert worker_pids() == workers
    assert threading.active_count() <= threads + 1  # the idle timer that was cancelled may still be ending


@pytest.mark.parametrize(
    ("op", "count", "old", "new"),
    [("LoadModel", 2, (1, 2), (2, 1)), ("Arrange", 1, (2, 1), (1, 2))],
    ids=["half is sent", "all is withdrawn"],
)
def test_a_cancel_amid_a_change_of_layout_leaves_no_worker_with_the_wrong_layers(small, op, count, old, new):
    from comfy.model_management import InterruptProcessingException

    from sparsp_core.weights.requests import LoadModel

    def interrupt(*_):
        raise InterruptProcessingException

    inputs = job(small, empty(3))
    ours(inputs, pool=pool(*old))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LoadModel, "lag", lambda *_: 99 * (op == "Arrange"))  # it stays with the host
        with before(op, count, interrupt), pytest.raises(InterruptProcessingException):
            ours(inputs, pool=pool(*new))
    for layout in (1, 2), (2, 1):
        assert error(ours(inputs, pool=pool(*layout)).samples, stock(inputs)) < 1e-4


@pytest.mark.parametrize("phase", PHASES)
def test_after_one_death_the_run_carries_on(vae, encoded, tmp_path, phase):
    op, count, layout = PHASES[phase]
    reference, expected = ours(fresh_job(vae)), torch.cat(encoded.pop(0))
    with before(op, count, kill):
        got = ours(fresh_job(vae), pool=pool(*layout))
    assert " (number 1) died" in got.report["notes"][-1]
    assert error(got.samples, reference.samples) < 1e-4
    # H.264 magnifies a rounding's worth of difference, so frames are compared before it, and the file with those.
    written = encoded.pop(0)
    assert (torch.cat(written).int() - expected).abs().max() <= 1
    segments = [tmp_path / f"0_{index}.mp4" for index in range(len(written))]
    for path, frames in zip(segments, written, strict=True):
        mp4.write_segment(path, frames.numpy(), 16, 19, lambda: None)
    mp4.join(segments, whole := tmp_path / "whole.mp4", 16, {})
    assert torch.equal(got.video.get_components().images, type(got.video)(str(whole)).get_components().images)


def test_a_stock_sampler_carries_on_after_one_death_too(small):
    inputs = job(small, empty(3))
    with before("RunModelCall", 3, kill):
        assert error(pooled(inputs, pool=pool(2)), stock(inputs)) < 1e-4


def test_a_frozen_worker_is_noticed_and_a_second_loss_ends_the_run(vae, monkeypatch):
    monkeypatch.setattr(pool_module, "SILENT_SECONDS", 4)

    def freeze(pool, _):
        psutil.Process(pool.processes[0].pid).suspend()

    with (
        before("RunModelCall", (20, 40), freeze),
        pytest.raises(WorkerLostError, match=r" \(number 0\) froze.*are safe in"),
    ):
        ours(fresh_job(vae))
    assert not worker_pids()


def spoil(pool, request):
    vars(request).update(dict.fromkeys(vars(request)))


def spoil_build_config(pool, request):
    vars(request)["build_config"] = {}


def exhaust(pool, request):
    request.inputs["x"] = torch.zeros(1, 16, 1, 2, 2)
    vars(request.model_call.spread)["grid"] = Grid(2**40, 1, 1)


@pytest.mark.parametrize(
    ("op", "count", "act", "message"),
    [
        ("LoadModel", 2, spoil_build_config, "failed: KeyError"),
        pytest.param("RunModelCall", 40, exhaust, "ran out of memory", marks=pytest.mark.real_card),
        ("RunModelCall", 40, spoil, r"(?s)failed.*are safe in"),
    ],
)
def test_a_worker_that_raises_is_named_with_its_cause(vae, op, count, act, message):
    inputs = fresh_job(vae)
    with before(op, count, act), pytest.raises(WorkerError, match=message) as failure:
        ours(inputs)
    assert "The worker on " in str(failure.value)
    assert (ours(inputs).report["resumed_blocks"] > 0) == (op != "LoadModel")


def test_a_disk_that_fails_loses_no_latents(vae, monkeypatch, journals):
    inputs, write = fresh_job(vae), mp4.write_segment

    def fail_later(path, *rest):
        if path.name == "0_00003.mp4":
            raise OSError(errno.EIO, "Input/output error")
        write(path, *rest)

    monkeypatch.setattr(mp4, "write_segment", fail_later)
    with pytest.raises(RuntimeError, match=r"Input/output.*The video so far is.*Queue the same job again") as failure:
        ours(inputs)
    assert str(next(journals.iterdir())) in str(failure.value)
    assert ours(inputs, vae=None).report["resumed_blocks"] >= 4


def test_nan_stops_the_job_with_its_block_and_step(small):
    broken = [[torch.full((1, 7, 4096), torch.nan), {"start_percent": 0.5}]]
    late = node(
        "SparSPPromptTimeline", previous=text(1), conditioning=text(1) + broken, start_seconds=2.0, fade_seconds=0.0
    )
    with pytest.raises(NotFiniteError, match="in block 2 at step 3"):
        ours(job(small, empty(16, 4, 4), positive=late, blocks=blocks("matched", 3, 1)))
