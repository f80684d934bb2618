"""The engine's life cycle: Stop, Cancel and the loss of a worker, in any order and at any moment."""

import json
import random
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

from sparsp_core.errors import WorkerLostError
from sparsp_core.pool import pool as pool_module
from sparsp_core.pool.pool import Pool
from tests.host.faults import before, cancel
from tests.host.kit import blocks, empty, error, job, node, ours, pool, pooled, stock

pytestmark = pytest.mark.usefixtures("journals")


def stop(*_):
    from sparsp_core.ui import progress

    return progress.runs[""].stop()


def kill(pool, _):
    psutil.Process(pool.processes[1].pid).kill()


def long_job(model, vae):
    return job(model, empty(12, 4, 4), vae=vae, blocks=blocks("chain", 2, 1), steps=2, cfg=1.0)


def frames_of(result):
    return len(result.video.get_components().images)


@pytest.fixture
def moments(small, vae, monkeypatch):
    """Acts at chosen moments: each request, each ending of the workers and each start.

    A lost worker is played, since a real start takes seconds: its pool refuses all work until it is started again.
    Such a worker lives on, and may still open a decoder's weights, so those are kept.
    """
    from sparsp_core.engine import pools
    from sparsp_core.engine.decoding import parallel_vae
    from sparsp_core.sampling.output_buffer import OutputBuffer
    from sparsp_core.weights import store
    from sparsp_core.weights.requests import KeepOnly

    kept, copy = [], store.StoredVae
    monkeypatch.setattr(store, "StoredVae", lambda *given: kept.append(copy(*given)) or kept[-1])
    monkeypatch.setattr(
        parallel_vae.ParallelVae, "seconds", lambda *_: (100, 0)
    )  # or each start would time the decoder
    reference = ours(long_job(small, vae))
    (started,) = (handle.started for handle in pools.warm_pools())
    play = SimpleNamespace(script={}, count=0, log=[], dying=False, reference=reference)
    submit, pump, close, predicted = Pool.submit, Pool.pump, Pool.close, OutputBuffer.predicted

    def moment(what):
        play.count += 1
        for event in play.script.pop(play.count, ()):
            if event == "loss":
                play.dying = not started.pool.closed
            elif event == "cancel" or stop():
                play.log.append(event)
                if event == "cancel":
                    cancel()
        play.log.append(what)

    def noted(self, block, steps, estimate):
        play.log += ["prediction"] * (estimate is not None)
        predicted(self, block, steps, estimate)

    def played_pump(self):
        self.check()
        if play.dying:
            play.dying = False
            play.log.append("loss")
            self.close()
            raise WorkerLostError("The worker died.")
        pump(self)

    def played_close(self):
        if not self.closed:
            self.closed = True
            moment("ending")

    def start_again(devices, transport, check, say):
        moment("starting")
        check()
        return revive()

    def revive():
        script, play.script, play.dying, started.pool.closed = play.script, {}, False, False
        count, started.pool.check = play.count, lambda: None
        started.pool.void()
        started.pool.call(started.pool.everyone, KeepOnly([]))
        play.script, play.count = script, count
        return pools.PoolHandle(started)

    with monkeypatch.context() as patch:
        patch.setattr(Pool, "submit", lambda self, to, ask: moment(type(ask).__name__) or submit(self, to, ask))
        patch.setattr(Pool, "pump", played_pump)
        patch.setattr(Pool, "close", played_close)
        patch.setattr(pools, "_start", start_again)
        patch.setattr(OutputBuffer, "predicted", noted)
        yield play
    if not pools.warm_pools():
        started.pool.closed = False
        close(started.pool)


def test_stop_cancel_and_loss_in_any_order_give_what_the_user_asked_for(small, vae, moments, journals):
    import shutil

    import comfy.model_management as memory

    inputs, reference, chance, endings = long_job(small, vae), moments.reference, random.Random(0), set()
    ours(inputs)
    length = moments.count
    for _ in range(60):
        shutil.rmtree(journals, ignore_errors=True)
        moments.script, moments.count, moments.log = {}, 0, []
        at = chance.randint(1, length)
        for event in chance.choices(["stop", "loss", "cancel"], [4, 5, 1], k=chance.randint(1, 3)):
            moments.script.setdefault(at, []).append(event)
            at += chance.choice([0, 1, 1, 2, 3, 8])  # mostly within the handling of the event before
        case = str(moments.script)
        try:
            latent, video, report = node("SparSPSampler", **inputs, pool=pool(2))
            samples = latent["samples"] if isinstance(latent, dict) else None  # blocked, if all is still a draft
            result = SimpleNamespace(samples=samples, video=video, report=json.loads(report))
        except (memory.InterruptProcessingException, WorkerLostError) as failure:
            result = failure
        log, moments.script, moments.dying = list(moments.log), {}, False
        memory.interrupt_current_processing(False)
        if {"stop", "prediction"} <= set(log):  # from then on, only the job that was being sent goes out
            assert log[max(log.index("stop"), log.index("prediction")) :].count("RunModelCall") <= 1, case
        if isinstance(result, WorkerLostError):
            assert log.count("loss") >= 2, case
        elif isinstance(result, BaseException):
            assert "cancel" in log, case
        elif result.samples is None:
            assert ("stop" in log, result.report["finished_blocks"]) == (True, 0), case
        else:
            kept, final = result.samples.shape[2], result.report["final_frames"]
            assert error(result.samples, reference.samples[:, :, :kept]) < 1e-5, case
            assert final == 4 * kept - 3 or "stop" in log, case  # a Stop also ends decoding
            assert not final or frames_of(result) == final, case
            assert result.report["complete"] == (final == 45), case
            assert kept == 12 or "stop" in log, case
        endings.add((type(result).__name__, "stop" in log, "loss" in log))
        if isinstance(result, BaseException) or not result.report["complete"]:
            assert error(ours(inputs, vae=None).samples, reference.samples) < 1e-5, case
    assert {("SimpleNamespace", True, True), ("WorkerLostError", False, True)} <= endings
    assert len(endings) >= 7


def test_a_stop_while_the_survivors_of_a_real_death_are_being_ended_keeps_the_video_so_far(small, vae, monkeypatch):
    inputs, close = long_job(small, vae), Pool.close
    reference = ours(inputs)
    monkeypatch.setattr(Pool, "close", lambda self: (stop(), close(self)))
    with before("RunModelCall", 6, kill):
        result = ours(inputs)
    kept = result.samples.shape[2]
    assert 0 < kept < 12
    assert error(result.samples, reference.samples[:, :, :kept]) < 1e-5
    assert frames_of(result) == 4 * kept - 3


def test_a_worker_lost_after_the_last_model_call_costs_nothing(small):
    from sparsp_core.engine import pools
    from sparsp_core.ui import progress

    def kill_at_last_step(args):
        if args["sigma"][0] < 0.9:
            kill(pools.warm_pools()[0].pool, None)
        return args["denoised"]

    inputs = job(small, empty(3), steps=2)
    (model := small.clone()).set_model_sampler_post_cfg_function(kill_at_last_step)
    assert error(pooled(inputs | {"model": model}, pool=pool(2)), stock(inputs)) < 1e-4
    assert "lost after the work was done" in progress.runs[""].state["report"]["notes"][-1]


def test_a_trace_that_cannot_be_written_is_a_note(small, comfy_base):
    blocker = comfy_base / "output" / "sparsp_traces"
    moved = blocker.rename(blocker.with_name("other_traces")) if blocker.exists() else None
    blocker.parent.mkdir(exist_ok=True)
    blocker.touch()
    report = ours(job(small, empty(3)), pool=pool(2, trace=True)).report
    blocker.unlink()
    if moved:
        moved.rename(blocker)
    assert report["trace"] is None
    assert "The trace could not be written" in report["notes"][0]


def test_cancel_does_not_wait_for_a_frozen_idle_worker(small, monkeypatch):
    import comfy.model_management as memory

    from sparsp_core.engine import pools
    from sparsp_core.ui import progress

    inputs, texts = job(small, empty(3)), []
    ours(inputs)
    psutil.Process(pools.warm_pools()[0].pool.processes[0].pid).suspend()
    monkeypatch.setattr(pool_module, "SILENT_SECONDS", 60)
    monkeypatch.setattr(pools, "_start", lambda *_: pytest.fail("it waited until the worker was given up"))

    def press():
        texts.append(progress.runs[""].state["text"])
        cancel()

    with (
        before("Reset", 1, lambda *_: threading.Timer(0.3, press).start()),
        pytest.raises(memory.InterruptProcessingException),
    ):
        ours(inputs)
    assert (texts, pools.warm_pools()) == (["Waking the workers"], [])


@pytest.mark.parametrize("after", [True, False])
def test_a_wrapper_that_samples_twice_equals_stock(small, after):
    def twice(model):
        def in_halves(executor, noise, latent, sampler, sigmas, *args, **kwargs):
            half = executor(noise, latent, sampler, sigmas[:3], *args, **kwargs)
            return executor(torch.zeros_like(noise), 0.9 * half, sampler, sigmas[2:], *args, **kwargs)

        (wrapped := model.clone()).add_wrapper_with_key("outer_sample", "twice", in_halves)
        return wrapped

    def on_pool(model):
        return node("SparSPModel", model=model, pool=pool(2))

    inputs = job(twice(small), empty(3), steps=4)
    got = stock(inputs, model=twice(on_pool(small)) if after else on_pool(twice(small)))
    assert error(got, stock(inputs)) < 1e-4 < error(got, stock(inputs, model=small))
