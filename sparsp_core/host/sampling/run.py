"""A sampler node's run from start to end: queue, stream and report, and what is kept when it goes wrong."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import comfy.model_management as memory
import torch

from sparsp_core.denoise import timeline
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
from sparsp_core.host.ui import live, painters
from sparsp_core.host.ui.output import entry, journal_root
from sparsp_core.host.ui.progress import Progress
from sparsp_core.plan.schedule import Schedule
from sparsp_core.video.drafts import Draft, Drafts
from sparsp_core.video.stream import Segments, Stream

_DECODING = "Decoding the finished blocks"


@dataclass(frozen=True, kw_only=True)
class Result:
    """`latent` and `videos` hold only what is final, which after a Stop may be nothing. `with_drafts` has the rest."""

    latent: Latent | None
    videos: list[Path]
    entries: list[dict[str, str]]
    with_drafts: list[dict[str, str]]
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


def _journal(task: Task) -> Journal:
    journal = Journal(journal_root(), task.identity())
    if journal.undecoded and task.no_video:  # it was kept only to be decoded
        journal.remove()
    return journal


def _with_journal(task: Task, earlier: Task | None) -> tuple[Task, Journal]:
    """The `earlier` form of the task is taken only to finish a journal that an earlier release began."""
    if earlier:
        journal = _journal(earlier)
        if _settle_references(journal) == "video":
            journal.note(
                "An earlier release began this job. It keeps its windows, which may lose the reference picture."
            )
            return earlier, journal
    journal = _journal(task)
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
        self.spans = [self._frames(block) for block in range(len(task.plan.blocks))]
        shown = [span for span in self.spans if span]
        self.trimmed = len(self.spans) - len(shown)  # blocks with no segment
        self.form = task.models[0].patcher.get_model_object("latent_format")
        rough, fine = functools.partial(painters.colours, self.form), painters.tiny_decoder(self.form)
        self.drafts = Drafts(output.segment_folder, task.fps, shown, rough, fine, status.draft)
        seconds = (recipe.samples.shape[2] - 1) * recipe.video.frames_per_latent / task.fps
        unused = [note for side in (recipe.positive, recipe.negative) for note in timeline.unused(side, seconds)]
        for note in dict.fromkeys(unused):
            journal.note(note)
        status.update(notes=[*task.notes, *journal.notes])

    def _shown(self, block: int) -> range:
        """A block's latents that are in the video."""
        span = self.task.plan.blocks[block]
        return range(max(span.start, self.task.output.settings.trim_latents), span.stop)

    def _frames(self, block: int) -> range:
        shown, frames, trim = self._shown(block), self.task.recipe.video.frames, self.task.output.settings.trim_latents
        return range(frames(shown.start - trim), frames(shown.stop - trim))

    @property
    def _final(self) -> int:
        """The blocks whose segments are written."""
        return len(self.segments.written) // len(self.latents)

    def _stopping(self) -> bool:
        """A Stop waits until there is something to keep."""
        return self.live.stopping and (self.drafts.has_beginning or self.done > self.trimmed)

    @property
    def _sampled(self) -> bool:
        return self._stopping() or self.done == len(self.task.plan.blocks)

    def _needs_workers(self) -> bool:
        to_show = self.done - self.trimmed if self.vae and not self.live.stopping_decoder else 0
        return not self._sampled or self.segments.begun < to_show

    def _predicted(self, block: int, steps: int, estimate: torch.Tensor | None) -> None:
        if estimate is not None and (shown := self._shown(block)):
            own = estimate[:, :, -len(shown) :].to("cpu", copy=True)  # the sampler may write to it again
            self.drafts.predict(block - self.trimmed, steps, lambda: own)

    def _attempt(self, session: Session) -> None:
        task, recipe, blocks = self.task, self.task.recipe, len(self.task.plan.blocks)
        self.live.may_stop = True
        progress = Progress(self.live, session, task, [len(span) for span in self.spans])
        stream = self.vae and Stream(
            self.segments,
            self.vae.decoder(session),
            recipe.video.frames,
            session.pool.wake,
            lambda: self.live.stopping_decoder,
        )
        passed = 0

        def stepped(block: int, steps: int, estimate: torch.Tensor | None) -> None:
            progress.step(block, steps, estimate)
            self._predicted(block, steps, estimate)

        def finished(block: int) -> None:
            nonlocal passed
            passed, self.done = block + 1, max(self.done, block + 1)
            progress.step(block, max(1, recipe.steps))
            if stream and passed == blocks:  # now, since a decoder in this process keeps it waiting
                self.live.update(phase="decoding", text=_DECODING)
            if shown := self._shown(block):
                latents = self.latents[:, :, shown.start : shown.stop]
                if recipe.ends_clean:
                    self.drafts.predict(block - self.trimmed, recipe.steps, lambda: self.form.process_in(latents))
                if stream:
                    stream.add(latents, last=passed == blocks)

        def wait() -> None:
            progress.show(self._final)
            self.drafts.pump(self._final, session.estimated_seconds)
            session.pool.pump()
            if stream:
                stream.pump()

        if not recipe.steps:
            self.done = blocks
        if not self._sampled:
            self._sample(session, stepped, finished, wait)
            session.pool.void(spare=Decode)  # after a Stop, jobs are still on their way
        if stream and self.done > self.trimmed:
            self.live.update(phase="decoding", text=_DECODING)
        for block in range(passed, self.done):  # those that an earlier session finished
            self.live.check()
            finished(block)
        progress.show(self._final, now=True)
        if stream:
            stream.drain(wait)
        self.live.may_stop = False
        if self.live.stopping_decoder:
            session.pool.void()
        progress.show(self._final, now=True)

    def _sample(
        self,
        session: Session,
        stepped: Callable[[int, int, torch.Tensor | None], None],
        finished: Callable[[int], None],
        wait: Callable[[], None],
    ) -> None:
        schedule = Schedule(self.task.plan, session.layout.stages)
        if self.vae:
            schedule.hurry_first_block(self.task.calls)
        denoiser = PoolDenoiser(self.task, self.latents, session, stepped)
        queue = BlockQueue(self.task.plan, schedule, denoiser, self.journal, self.latents, finished)
        try:
            queue.run(wait, self._stopping)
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

    def _save_with_drafts(self, drafts: list[Draft]) -> list[dict[str, str]]:
        """What is final must be kept even if this fails."""
        output, paths = self.task.output, []
        try:
            if drafts:
                self.live.update(text="Saving the draft")
                paths = output.save_with_drafts(self.segments.written, drafts, self.task.fps, self.live.check)
        except (OSError, av.FFmpegError) as error:
            self.journal.note(f"The draft could not be saved: {error}")
        return [entry(path, output.kind) for path in paths]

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
            whole = self.done == len(self.spans) and (not self.vae or self.trimmed + self._final == self.done)
            drafts = self.drafts.finish(self._final)
            with_drafts = [] if whole else self._save_with_drafts(drafts)
            return self._result(report, whole, self._save(), with_drafts, drafts)
        except BaseException as error:
            safe = self._salvage()
            if isinstance(error, memory.InterruptProcessingException | InputError) or not isinstance(error, Exception):
                raise
            kind = type(error) if isinstance(error, WorkerError | NotFiniteError) else RuntimeError
            raise kind(f"{str(error) or type(error).__name__}{safe}") from error

    def _advice(self, report: dict[str, Any]) -> str:
        if report["complete"]:
            connect = " This is only a draft. Connect a vae and press Run: the video is decoded, not sampled again."
            return self.task.no_video + connect * self.journal.undecoded
        final, draft = (report[f"{kind}_frames"] / self.task.fps for kind in ("final", "draft"))
        length = self.spans[-1].stop / self.task.fps
        return f"Of {length:.1f} s, {final:.1f} s are final and {draft:.1f} s are a draft. Resume goes on from here."

    def _result(
        self,
        pool_report: dict[str, Any],
        whole: bool,
        videos: list[Path],
        with_drafts: list[dict[str, str]],
        drafts: list[Draft],
    ) -> Result:
        task, blocks = self.task, self.task.plan.blocks
        if not whole:
            live.stops[live.current_node()] += 1
        elif task.vae is None and task.recipe.ends_clean:
            self.journal.keep_for_decoding()
        else:
            self.journal.remove()
        report = {
            "version": 1,
            "seconds": round(time.monotonic() - self.began, 3),
            "complete": whole,
            "blocks": len(blocks),
            "finished_blocks": self.done,
            "resumed_blocks": self.resumed,
            "window_passes": self.passes,
            "final_frames": sum(segment.frames for segment in self.segments.written if not segment.batch),
            "draft_frames": sum(draft.frames for draft in drafts if not draft.batch),
            **pool_report,
            "settings": task.settings() | pool_report["settings"],
            "notes": [*task.notes, *self.journal.notes, *pool_report["notes"]],
        }
        self.live.update(with_drafts=with_drafts)
        self.live.report(report, "done" if whole else "stopped", self._advice(report))
        return Result(
            latent=self._latent() if self.done else None,
            videos=videos,
            entries=self.live.state["videos"],
            with_drafts=with_drafts,
            no_video=task.no_video,
            report=report,
        )

    def _latent(self) -> Latent:
        blocks, given = self.task.plan.blocks, self.task.recipe.latent
        latent = {key: value for key, value in given.items() if self.done == len(blocks) or key != "noise_mask"}
        finished = self.latents[:, :, : blocks[self.done - 1].stop]
        return latent | {"samples": finished.to(memory.intermediate_device()).contiguous()}
