"""A sampler node's run from start to end: queue, stream and report, and what is kept when it goes wrong."""

import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import comfy.model_management as memory
import torch

from sparsp_core.denoise.block_queue import BlockQueue, NotFiniteError
from sparsp_core.denoise.journal import Journal
from sparsp_core.errors import InputError, WorkerError, WorkerLostError
from sparsp_core.host.decode import decoders
from sparsp_core.host.engine import pools
from sparsp_core.host.engine.session import Session
from sparsp_core.host.runner.requests import Decode
from sparsp_core.host.sampling.denoiser import PoolDenoiser
from sparsp_core.host.sampling.recipe import Latent
from sparsp_core.host.sampling.task import Task
from sparsp_core.host.ui import live
from sparsp_core.host.ui.output import entry, journal_root
from sparsp_core.host.ui.progress import Progress
from sparsp_core.plan.schedule import Schedule
from sparsp_core.video.stream import Stream


@dataclass(frozen=True, kw_only=True)
class Result:
    """`no_video` is the reason why there are no `videos`."""

    latent: Latent
    videos: list[Path]
    entries: list[dict[str, str]]
    no_video: str
    report: dict[str, Any]


def run(task: Task) -> Result:
    interrupt = memory.throw_exception_if_processing_interrupted
    with live.Live(interrupt, stoppable=True, workflow=task.output.settings.workflow_id) as status:
        return _Run(task, status).finish()


class _Run:
    def __init__(self, task: Task, status: live.Live) -> None:
        self.task, self.live, self.began = task, status, time.monotonic()
        recipe, output = task.recipe, task.output
        self.latents = torch.empty(recipe.samples.shape) if recipe.steps else recipe.samples.float().cpu().clone()
        if recipe.beginning is not None:
            self.latents[:, :, : recipe.beginning.shape[2]] = recipe.beginning
        status.say("Reading the weights, to find this job's journal")
        self.journal = Journal(journal_root(), task.identity())
        self.journal.trim_others()
        frames = recipe.video.frames(recipe.samples.shape[2] - output.settings.trim_latents)
        self.progress = Progress(status, task.plan, max(1, recipe.steps), frames, task.models[0].patcher)
        self.stream = Stream(output.segment_folder, task.fps, output.settings.crf, recipe.video.frames, status.segment)
        self.done = self.passes = self.resumed = 0

    def _finished(self, block: int) -> None:
        task, span = self.task, self.task.plan.blocks[block]
        self.done = block + 1
        self.progress.step(block, task.recipe.steps)
        start = max(span.start, task.output.settings.trim_latents)
        if not task.no_video and start < span.stop:
            self.stream.add(self.latents[:, :, start : span.stop], last=self.done == len(task.plan.blocks))

    def _sample(self, session: Session, wait: Callable[[], None]) -> None:
        plan = self.task.plan
        if not self.task.recipe.steps:
            for block in range(len(plan.blocks)):
                self._finished(block)
            return
        schedule = Schedule(plan, session.layout.stages, session.layout.swap_group)
        if not self.task.no_video:
            schedule.hurry_first_block(self.task.calls)
        denoiser = PoolDenoiser(self.task, self.latents, session.dispatcher, self.progress.step)
        queue = BlockQueue(plan, schedule, denoiser, self.journal, self.latents, self._finished)
        try:
            queue.run(wait)
        finally:
            self.passes += queue.passes
            self.resumed = queue.resumed

    def _attempt(self) -> dict[str, Any]:
        task, decodes = self.task, not self.task.no_video
        with pools.borrow(task.pool, self.live.say, self.live.check) as warm:
            session = Session(warm, task.pool, task.models, self.live.say)
            if decodes:
                self.stream.start(decoders.plan_with_decoder(task, session), session.pool.wake)
            else:
                session.plan(task.work(None))
            session.load(task.attention)
            self.progress.begin(session, task.fps)

            def wait() -> None:
                self.progress.show()
                session.pool.pump()
                if decodes:
                    self.stream.pump()

            try:
                self._sample(session, wait)
            except live.Stopped:
                session.pool.void(spare=Decode)
            self.live.update(phase="decoding", text="Decoding the last blocks")
            self.live.stop_wanted = False
            if decodes:
                self.stream.end()
                self.stream.pump()
                while self.stream.busy:
                    wait()
            self.progress.show(now=True)
            return session.finish(as_planned=self.passes == len(task.plan.windows) * task.calls > 0)

    def _attempts(self) -> dict[str, Any]:
        try:
            return self._attempt()
        except WorkerLostError as error:
            logging.warning("SparSP: %s\nStarting the workers again.", error)
            self.live.update(phase="starting", text="A worker was lost. Starting the workers again.")
            lost = str(error).splitlines()[0]
        report = self._attempt()
        report["notes"].append(f"The workers were started again. {lost}")
        return report

    def _save(self) -> list[Path]:
        self.stream.close()
        videos = self.task.output.save(self.stream.segments, self.task.fps)
        self.live.update(videos=[entry(path, self.task.output.kind) for path in videos])
        return videos

    def _salvage(self) -> str:
        """Save the segments that exist, and say what is safe."""
        text = ""
        with contextlib.suppress(OSError, av.FFmpegError):
            if videos := self._save():
                text = f" The video so far is {videos[0]}."
        if self.journal.folder.is_dir():
            text += (
                f" The latents so far ({self.done} of {len(self.task.plan.blocks)} blocks finished) are safe in "
                f"{self.journal.folder}. Queue the same job again to go on; the devices, vae and output may differ."
            )
        logging.info("SparSP: the run did not finish.%s", text)
        return text

    def finish(self) -> Result:
        try:
            report = self._attempts()
            if not self.done:
                raise memory.InterruptProcessingException
            return self._result(report, self._save())
        except BaseException as error:
            safe = self._salvage()
            if isinstance(error, memory.InterruptProcessingException | InputError) or not isinstance(error, Exception):
                raise
            kind = type(error) if isinstance(error, WorkerError | NotFiniteError) else RuntimeError
            raise kind(f"{error}{safe}") from error

    def _result(self, pool_report: dict[str, Any], videos: list[Path]) -> Result:
        task, blocks = self.task, self.task.plan.blocks
        if whole := self.done == len(blocks):
            self.journal.remove()
        else:
            live.stops[live.current_node()] += 1
        report = {
            "version": 1,
            "seconds": round(time.monotonic() - self.began, 3),
            "complete": whole,
            "settings": task.settings(),
            "blocks": len(blocks),
            "finished_blocks": self.done,
            "resumed_blocks": self.resumed,
            "window_passes": self.passes,
            **pool_report,
        }
        self.live.report(report, "done" if whole else "stopped")
        latent = {key: value for key, value in task.recipe.latent.items() if whole or key != "noise_mask"}
        finished = self.latents[:, :, : blocks[self.done - 1].stop]
        latent["samples"] = finished.to(memory.intermediate_device()).contiguous()
        no_video = task.no_video or ("" if videos else "The run was stopped before any frame was finished.")
        return Result(latent=latent, videos=videos, entries=self.live.state["videos"], no_video=no_video, report=report)
