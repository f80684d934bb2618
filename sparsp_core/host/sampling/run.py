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
from sparsp_core.errors import InputError, WorkerError
from sparsp_core.host.decode.decoders import Vae
from sparsp_core.host.engine.engine import engine
from sparsp_core.host.engine.order import Order
from sparsp_core.host.engine.session import Session
from sparsp_core.host.runner.requests import Decode
from sparsp_core.host.sampling.denoiser import PoolDenoiser
from sparsp_core.host.sampling.prepared import prepared
from sparsp_core.host.sampling.recipe import Latent
from sparsp_core.host.sampling.task import Task
from sparsp_core.host.ui import live
from sparsp_core.host.ui.output import entry, journal_root
from sparsp_core.host.ui.progress import Progress
from sparsp_core.plan.schedule import Schedule
from sparsp_core.video.stream import Segments, Stream


@dataclass(frozen=True, kw_only=True)
class Result:
    """`no_video` is the reason why there are no `videos`."""

    latent: Latent
    videos: list[Path]
    entries: list[dict[str, str]]
    no_video: str
    report: dict[str, Any]


def run(task: Task) -> Result:
    interrupt, earlier = memory.throw_exception_if_processing_interrupted, task.as_in_format_1()
    with (
        live.Live(interrupt, stoppable=True, workflow=task.output.settings.workflow_id) as status,
        prepared(task.models),
    ):
        status.say("Reading the weights, to find this job's journal")
        return _Run(*_with_journal(task, earlier), status).finish()


def _with_journal(task: Task, earlier: Task | None) -> tuple[Task, Journal]:
    """The `earlier` form of the task is taken only to finish a journal that an earlier release began."""
    if earlier:
        journal = Journal(journal_root(), earlier.identity())
        if _settle_references(journal) == "video":
            journal.note(
                "An earlier release began this job. It keeps its windows, which may lose the reference picture."
            )
            return earlier, journal
    journal = Journal(journal_root(), task.identity())
    _settle_references(journal)
    return task, journal


def _settle_references(journal: Journal) -> str:
    """What a begun journal takes reference pictures for. A new one records today's choice."""
    return journal.choice("references", made="recognised", released="video")


class _Run:
    """It outlasts the pool's faults. Each session goes through the video from its beginning, helped by the journal."""

    def __init__(self, task: Task, journal: Journal, status: live.Live) -> None:
        self.task, self.journal, self.live, self.began = task, journal, status, time.monotonic()
        recipe, output = task.recipe, task.output
        self.latents = torch.empty(recipe.samples.shape) if recipe.steps else recipe.samples.float().cpu().clone()
        if recipe.beginning is not None:
            self.latents[:, :, : recipe.beginning.shape[2]] = recipe.beginning
        self.journal.trim_others()
        self.segments = Segments(output.segment_folder, task.fps, output.settings.crf, status.segment)
        self.vae = None if task.no_video else Vae(task.vae, recipe.video, recipe.samples.shape, task.grid.latents)
        self.done = self.passes = self.resumed = 0

    def _shown(self, block: int) -> range:
        """A block's latents that are in the video."""
        span = self.task.plan.blocks[block]
        return range(max(span.start, self.task.output.settings.trim_latents), span.stop)

    @property
    def _sampled(self) -> bool:
        return self.live.stopping or self.done == len(self.task.plan.blocks)

    def _needs_workers(self) -> bool:
        to_show = sum(bool(self._shown(block)) for block in range(self.done)) if self.vae else 0
        return not self._sampled or self.segments.begun < to_show

    def _attempt(self, session: Session) -> None:
        task, recipe, blocks = self.task, self.task.recipe, len(self.task.plan.blocks)
        frames = recipe.video.frames(recipe.samples.shape[2] - task.output.settings.trim_latents)
        self.live.may_stop = True
        progress = Progress(
            self.live, session, task.plan, max(1, recipe.steps), frames, task.fps, task.models[0].patcher
        )
        stream = self.vae and Stream(self.segments, self.vae.decoder(session), recipe.video.frames, session.pool.wake)
        passed = 0

        def finished(block: int) -> None:
            nonlocal passed
            passed, self.done = block + 1, max(self.done, block + 1)
            progress.step(block, recipe.steps)
            if stream and (shown := self._shown(block)):
                stream.add(self.latents[:, :, shown.start : shown.stop], last=passed == blocks)

        def wait() -> None:
            progress.show()
            session.pool.pump()
            if stream:
                stream.pump()

        if not recipe.steps:
            self.done = blocks
        if not self._sampled:
            self._sample(session, progress, finished, wait)
            session.pool.void(spare=Decode)  # after a Stop, jobs are still on their way
        self.live.may_stop = False
        self.live.update(phase="decoding", text="Decoding the last blocks")
        for block in range(passed, self.done):  # those that an earlier session finished
            self.live.check()
            finished(block)
        if stream:
            stream.drain(wait)
        progress.show(now=True)

    def _sample(
        self, session: Session, progress: Progress, finished: Callable[[int], None], wait: Callable[[], None]
    ) -> None:
        schedule = Schedule(self.task.plan, session.layout.stages)
        if self.vae:
            schedule.hurry_first_block(self.task.calls)
        denoiser = PoolDenoiser(self.task, self.latents, session, progress.step)
        queue = BlockQueue(self.task.plan, schedule, denoiser, self.journal, self.latents, finished)
        try:
            queue.run(wait, lambda: self.live.stopping)
            denoiser.finish()
        finally:
            denoiser.close()
            self.passes += queue.passes
            self.resumed = queue.resumed

    def _on_pool(self) -> dict[str, Any]:
        task = self.task
        order = Order(
            settings=task.pool,
            models=task.models,
            attention=task.attention,
            grid=task.grid,
            work=lambda: task.work(None),
            settle=lambda made: self.journal.choice("attention", made, released="sparse"),
            vae=self.vae,
        )
        with engine(order, self.live) as running:
            running.run(self._attempt, self._needs_workers)
            self.live.may_stop = False
            self.segments.finish()
            return running.report(as_planned=self.passes == len(task.plan.windows) * task.calls > 0)

    def _save(self) -> list[Path]:
        self.segments.close()
        videos = self.task.output.save(self.segments.written, self.task.fps)
        self.live.update(videos=[entry(path, self.task.output.kind) for path in videos])
        return videos

    def _salvage(self) -> str:
        """Save the segments that exist, and say what is safe."""
        text = ""
        with contextlib.suppress(OSError, av.FFmpegError):
            if videos := self._save():
                text = f" The video so far is {videos[0]}."
        if self.journal.complete and self.journal.folder.is_dir():
            text += (
                f" The latents so far ({self.done} of {len(self.task.plan.blocks)} blocks finished) are safe in "
                f"{self.journal.folder}. Queue the same job again to go on; the devices, vae and output may differ."
            )
        logging.info("SparSP: the run did not finish.%s", text)
        return text

    def finish(self) -> Result:
        try:
            report = self._on_pool()
            if not self.done:
                raise memory.InterruptProcessingException
            return self._result(report, self._save())
        except BaseException as error:
            safe = self._salvage()
            if isinstance(error, memory.InterruptProcessingException | InputError) or not isinstance(error, Exception):
                raise
            kind = type(error) if isinstance(error, WorkerError | NotFiniteError) else RuntimeError
            raise kind(f"{str(error) or type(error).__name__}{safe}") from error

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
            "blocks": len(blocks),
            "finished_blocks": self.done,
            "resumed_blocks": self.resumed,
            "window_passes": self.passes,
            **pool_report,
            "settings": task.settings() | pool_report["settings"],
            "notes": [*task.notes, *self.journal.notes, *pool_report["notes"]],
        }
        self.live.report(report, "done" if whole else "stopped")
        latent = {key: value for key, value in task.recipe.latent.items() if whole or key != "noise_mask"}
        finished = self.latents[:, :, : blocks[self.done - 1].stop]
        latent["samples"] = finished.to(memory.intermediate_device()).contiguous()
        no_video = task.no_video or ("" if videos else "The run was stopped before any frame was finished.")
        return Result(latent=latent, videos=videos, entries=self.live.state["videos"], no_video=no_video, report=report)
