"""Faults, injected in each phase of a run, and what the journal makes of them."""

import contextlib
import errno
import shutil
import threading

import psutil
import pytest
import torch

from scripts import random_models
from sparsp_core.attention.tiles import Grid
from sparsp_core.denoise.block_queue import NotFiniteError
from sparsp_core.errors import WorkerError, WorkerLostError
from sparsp_core.pool import pool as pool_module
from sparsp_core.video import mp4
from tests.host.kit import blocks, empty, error, job, load, node, ours, pool, pooled, randn, stock, text, with_lora


@pytest.fixture(autouse=True)
def journals(comfy_base):
    root = comfy_base / "user" / "__sparsp" / "journals"
    shutil.rmtree(root, ignore_errors=True)
    return root


@contextlib.contextmanager
def before(op, count, act):
    """Call `act` with the pool and the arguments, ahead of these requests of one kind."""
    submit, seen = pool_module.Pool.submit, []

    def watched(self, workers, request):
        if type(request).__name__ == op:
            seen.append(op)
            if len(seen) in (count if isinstance(count, tuple) else (count,)):
                act(self, request)
        return submit(self, workers, request)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool_module.Pool, "submit", watched)
        yield


def cancel(*_):
    import comfy.model_management

    comfy.model_management.interrupt_current_processing()


def cancelled(inputs, op, count, **more):
    import comfy.model_management

    with before(op, count, cancel), pytest.raises(comfy.model_management.InterruptProcessingException):
        ours(inputs, **more)


def worker_pids():
    return {child.pid for child in psutil.Process().children() if "utf8" in child.cmdline()}


def kill(pool, _):
    psutil.Process(pool.processes[1].pid).kill()


def fresh_job(vae):
    """Its weights have not been sent yet."""
    return job(
        load("fresh", random_models.wan(heads=1, layers=2)), empty(20, 4, 4), vae=vae, blocks=blocks("blend", 2, 1)
    )


PHASES = {
    "loading": ("AddWeights", 2, (2, 1)),
    "sampling": ("RunJob", 30, (2, 1)),
    "transfer": ("RunJob", 30, (1, 2)),
    "decoding": ("Decode", 3, (2, 1)),
}


@pytest.mark.parametrize("sampler", ["uni_pc", "dpmpp_2m_sde", "heun"])
@pytest.mark.parametrize(
    ("mode", "anchor"), [("blend", "off"), ("blend", "on"), ("paper", "off"), ("matched", "on"), ("chain", "off")]
)
def test_a_cancelled_job_resumes_to_the_same_latents(small, journals, mode, anchor, sampler):
    settings = blocks(mode, 2, 1, anchor=anchor, lookahead_latents=-1 if mode in ("blend", "chain") else 1)
    inputs = job(small, empty(21, 4, 4), blocks=settings, sampler_name=sampler, cfg=1.0, denoise=0.9)
    whole = ours(inputs)
    passes = whole.report["window_passes"]
    cancelled(inputs, "RunJob", done := passes * 3 // 4)
    resumed = ours(inputs, pool=pool(1, 2) if sampler == "heun" else pool(2))
    assert error(resumed.samples, whole.samples) < 1e-5
    assert resumed.report["resumed_blocks"] >= 2
    assert resumed.report["window_passes"] <= passes - done + 5 + passes // 10  # those in flight, and one round
    assert not list(journals.iterdir())


def test_one_block_resumes_between_its_steps(small):
    inputs = job(small, empty(3), steps=8, cfg=1.0, sampler_name="euler_ancestral")
    cancelled(inputs, "RunJob", 6)
    resumed = ours(inputs)
    assert resumed.report["window_passes"] == 3
    assert error(resumed.samples, stock(inputs)) < 1e-5


def test_any_damaged_file_costs_time_but_never_the_result(small, journals, tmp_path):
    inputs = job(small, empty(21, 4, 4), blocks=blocks("blend", 2, 1), cfg=1.0, steps=2, sampler_name="uni_pc")
    whole = ours(inputs)
    cancelled(inputs, "RunJob", 17)
    (folder,) = journals.iterdir()
    shutil.copytree(folder, tmp_path / "intact")
    newest = max(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns).name
    for index, name in enumerate(sorted(path.name for path in folder.iterdir())):
        shutil.copytree(tmp_path / "intact", folder, dirs_exist_ok=True)
        data = (folder / name).read_bytes()
        (folder / name).write_bytes(data[: len(data) // 2] if index % 2 else data[:-4] + bytes(4))
        resumed = ours(inputs)
        assert error(resumed.samples, whole.samples) < 1e-5, name
        assert name != newest or resumed.report["resumed_blocks"] >= 3


def test_only_the_same_job_picks_up_a_journal(journals):
    weights = random_models.wan(heads=1, layers=2)
    model = with_lora(load("same", weights), weights, 1)
    inputs = job(
        node("RescaleCFG", model=model, multiplier=0.5), empty(19, 4, 4), blocks=blocks("blend", 2, 1), steps=2
    )
    cancelled(inputs, "RunJob", 32)
    nudged = {**weights, "blocks.1.ffn.2.bias": weights["blocks.1.ffn.2.bias"] + 1e-3}
    others = [with_lora(load("nudged", nudged), weights, 1), with_lora(model.parent, weights, 1, 0.9)]
    changes = [
        *({"model": node("RescaleCFG", model=other, multiplier=0.5)} for other in others),
        {"model": node("RescaleCFG", model=model, multiplier=0.6)},
        {"model": node("ModelSamplingSD3", model=inputs["model"], shift=2.0)},
        {"seed": 4},
        {"cfg": 2.0},
        {"sampler_name": "dpmpp_2m"},
        {"scheduler": "beta"},
        {"positive": text(9)},
        {"negative": text(2, strength=0.5)},
        {"latent_image": {"samples": randn(1, 16, 19, 4, 4)}},
        {"blocks": blocks("blend", 2, 1, lead_in=False)},
        {"attention": node("SparSPAttention")},
        {"low_noise_model": model},
    ]
    for change in changes:
        assert ours(inputs, **change).report["resumed_blocks"] == 0, change
    reloaded = node("RescaleCFG", model=with_lora(load("again", weights), weights, 1), multiplier=0.5)
    assert ours(inputs, model=reloaded, crf=30).report["resumed_blocks"] > 0


@pytest.mark.parametrize("phase", PHASES)
def test_after_a_cancel_the_next_job_runs_on_the_same_workers(vae, phase):
    op, count, layout = PHASES[phase]
    inputs, reference = fresh_job(vae), ours(fresh_job(vae))
    workers, threads = worker_pids(), threading.active_count()
    cancelled(inputs, op, count, pool=pool(*layout))
    assert error(ours(inputs, pool=pool(*layout)).samples, reference.samples) < 1e-4
    assert worker_pids() == workers
    assert threading.active_count() <= threads + 1  # the idle timer that was cancelled may still be ending


@pytest.mark.parametrize("phase", PHASES)
def test_after_one_death_the_run_carries_on(vae, encoded, tmp_path, phase):
    op, count, layout = PHASES[phase]
    reference, expected = ours(fresh_job(vae)), torch.cat(encoded.pop(0))
    with before(op, count, kill):
        got = ours(fresh_job(vae), pool=pool(*layout))
    assert "cpu (number 1) died" in got.report["notes"][-1]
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
    with before("RunJob", 3, kill):
        assert error(pooled(inputs, pool=pool(2)), stock(inputs)) < 1e-4


def test_a_frozen_worker_is_noticed_and_a_second_loss_ends_the_run(vae, monkeypatch):
    monkeypatch.setattr(pool_module, "SILENT_SECONDS", 4)

    def freeze(pool, _):
        psutil.Process(pool.processes[0].pid).suspend()

    with (
        before("RunJob", (20, 40), freeze),
        pytest.raises(WorkerLostError, match=r"cpu \(number 0\) froze.*are safe in"),
    ):
        ours(fresh_job(vae))
    assert not worker_pids()


def spoil(pool, request):
    vars(request).update(dict.fromkeys(vars(request)))


def exhaust(pool, request):
    request.inputs["x"] = torch.zeros(1, 16, 1, 2, 2)
    vars(request.job.spread)["grid"] = Grid(2**40, 1, 1)


@pytest.mark.parametrize(
    ("op", "count", "act", "message"),
    [
        ("AddWeights", 2, spoil, "failed: KeyError"),
        ("RunJob", 40, exhaust, "ran out of memory"),
        ("Decode", 3, spoil, r"(?s)failed.*are safe in"),
    ],
)
def test_a_worker_that_raises_is_named_with_its_cause(vae, op, count, act, message):
    inputs = fresh_job(vae)
    with before(op, count, act), pytest.raises(WorkerError, match=message) as failure:
        ours(inputs)
    assert "The worker on cpu" in str(failure.value)
    assert (ours(inputs).report["resumed_blocks"] > 0) == (op != "AddWeights")


def test_a_full_disk_loses_no_latents(vae, monkeypatch, journals):
    inputs, write = fresh_job(vae), mp4.write_segment

    def fail_later(path, *rest):
        if path.name == "0_00003.mp4":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, *rest)

    monkeypatch.setattr(mp4, "write_segment", fail_later)
    with pytest.raises(RuntimeError, match=r"No space left.*The video so far is.*Queue the same job again") as failure:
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
