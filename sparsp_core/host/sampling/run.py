"""A sampler node's run on the pool: its journal, the queue of blocks, and the stream that decodes them."""

from collections.abc import Callable
from typing import Any

import comfy.model_management as memory
import torch

from sparsp_core.denoise import timeline
from sparsp_core.denoise.block_queue import BlockQueue, NotFiniteError
from sparsp_core.denoise.journal import Journal
from sparsp_core.errors import InputError, MachineLostError, WorkerError, WorkerLostError
from sparsp_core.host import mismatch
from sparsp_core.host.decode import spread
from sparsp_core.host.decode.decoders import Vae
from sparsp_core.host.engine.engine import Engine, engine
from sparsp_core.host.engine.order import Order
from sparsp_core.host.engine.session import Session
from sparsp_core.host.runner.requests import Decode
from sparsp_core.host.sampling.denoiser import PoolDenoiser
from sparsp_core.host.sampling.ending import Ending, Result
from sparsp_core.host.sampling.footage import Footage
from sparsp_core.host.sampling.prepared import prepared
from sparsp_core.host.sampling.task import Task
from sparsp_core.host.ui import live
from sparsp_core.host.ui.output import journal_root
from sparsp_core.host.ui.progress import Progress
from sparsp_core.plan.schedule import Schedule
from sparsp_core.pool.failure import RequestError
from sparsp_core.sampling import job_start
from sparsp_core.storage.jobs import Job
from sparsp_core.ui import delivery
from sparsp_core.video.stream import Stream
from sparsp_core.worker.out_of_memory import is_out_of_memory

_DECODING = "Decoding the finished blocks"
_ADVICE = (
    "\nIf a stock sampler runs this workflow, SparSP's adapter does not fit this ComfyUI's {}. {} SparSP Model with a "
    "stock sampler runs it as it is, on one card."
)


def run(task: Task) -> Result:
    interrupt, earlier = memory.throw_exception_if_processing_interrupted, task.as_in_format_1()
    with (
        live.Live(interrupt, stoppable=True, workflow=task.output.settings.workflow_id) as status,
        prepared(task.models),
    ):
        status.say("Reading the weights, to find this job's journal")
        if status.queue:
            delivery.settle(status.queue)  # the prompt before may have ended this very job
        return _Run(*_with_journal(task, earlier, status), status).finish()


def _journal(task: Task, status: live.Live) -> Journal:
    journal = Journal(journal_root(), task.identity())
    if task.no_video and not status.queue and Job(journal.folder).whole:  # a script repeats a job to compare its runs
        journal.remove()
    task.discard_if_wrong(journal)
    return journal


def _with_journal(task: Task, earlier: Task | None, status: live.Live) -> tuple[Task, Journal]:
    """The `earlier` form of the task is taken only to finish a journal that an earlier release began."""
    if earlier:
        journal = _journal(earlier, status)
        if _settle_references(journal) == "video":
            journal.note(
                "An earlier release began this job. It keeps its windows, which may lose the reference picture."
            )
            return earlier, journal
    journal = _journal(task, status)
    _settle_references(journal)
    return task, journal


def _settle_references(journal: Journal) -> str:
    """What a begun journal takes reference pictures for. A new one records today's choice."""
    return journal.choice("references", made="recognised", released="video")


class _Run:
    """It outlasts the pool's faults. Each session goes through the video from its beginning, helped by the journal."""

    def __init__(self, task: Task, journal: Journal, status: live.Live) -> None:
        self.task, self.journal, self.live, recipe = task, journal, status, task.recipe
        job = Job(journal.folder)
        self.footage = Footage(task, status, job)
        self.ending = Ending(task, self.footage, journal, job, status)
        shape = recipe.samples[:, :, : task.length].shape
        self.vae = None if task.no_video else Vae(task.vae, recipe.video, shape, task.grid.latents)
        self.passes = self.resumed = 0
        self._answered = False  # whether a model call has come back from the workers
        seconds = recipe.video.last_frame(task.length - 1) / task.fps
        unused = [note for side in (recipe.positive, recipe.negative) for note in timeline.unused(side, seconds)]
        for note in dict.fromkeys(unused):
            journal.note(note)
        status.update(notes=[*task.notes, *journal.notes])
        journal.on_note, journal.spared_bytes = status.note, job_start.check_room(task, self.footage, job)
        job_start.store_prompt(task, job, status)
        for note in () if journal.begun else job_start.why_it_starts_over(job):
            journal.note(note)

    def _stopping(self) -> bool:
        """A Stop waits until there is something to keep."""
        return self.live.stopping and (self.footage.drafts.has_beginning or self.footage.done > self.footage.trimmed)

    @property
    def _sampled(self) -> bool:
        return self._stopping() or self.footage.sampled

    def _needs_workers(self) -> bool:
        to_show = self.footage.done - self.footage.trimmed if self.vae and not self.live.stopping_decoder else 0
        return not self._sampled or self.footage.segments.begun < to_show

    def _attempt(self, session: Session) -> None:
        task, recipe, footage, blocks = self.task, self.task.recipe, self.footage, len(self.task.plan.blocks)
        self.live.may_stop = True
        progress = Progress(self.live, session, task, [len(span) for span in footage.spans])
        stream = self.vae and Stream(
            footage.segments,
            self.vae.decoder(session, self.journal.note, footage.nan_in_frame),
            recipe.video.frames,
            session.pool.wake,
            lambda: self.live.stopping_decoder,
        )
        passed = 0

        def stepped(block: int, steps: int, estimate: torch.Tensor | None) -> None:
            self._answered |= estimate is not None
            progress.step(block, steps, estimate)
            footage.predicted(block, steps, estimate)

        def finished(block: int) -> None:
            nonlocal passed
            passed, latents = block + 1, footage.finished(block)
            progress.step(block, max(1, recipe.steps))
            if stream and passed == blocks:  # now, since a decoder in this process keeps it waiting
                self.live.update(phase="decoding", text=_DECODING)
            if stream and latents is not None:
                stream.add(latents, last=passed == blocks)

        def wait() -> None:
            progress.show(footage.final)
            footage.drafts.pump(footage.final, session.estimated_seconds)
            session.pool.pump()
            if stream:
                stream.pump()

        if not recipe.steps:
            footage.done = blocks
        if not self._sampled:
            self._sample(session, stepped, finished, wait)
            session.pool.void(spare=Decode)  # after a Stop, jobs are still on their way
            if footage.sampled:
                self.journal.keep_only_blocks()
        if stream and footage.done > footage.trimmed:
            self.live.update(phase="decoding", text=_DECODING)
        for block in range(passed, footage.done):  # those that an earlier session finished
            self.live.check()
            finished(block)
        progress.show(footage.final, now=True)
        if stream:
            stream.drain(wait)
        self.live.may_stop = False
        if self.live.stopping_decoder:
            session.pool.void()
        progress.show(footage.final, now=True)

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
        denoiser = PoolDenoiser(self.task, self.footage.latents, session, self.journal, stepped)
        rows = self.footage.latents
        stateful = self.task.calls * any(model.wrapped for model in self.task.models)
        queue = BlockQueue(
            self.task.plan, schedule, denoiser, self.journal, rows, finished, self.task.streams, stateful
        )
        try:
            queue.run(wait, self._stopping)
            denoiser.finish()
        finally:
            denoiser.close(complete=queue.done == len(self.task.plan.blocks))
            self.passes += queue.passes - denoiser.replayed
            self.resumed = queue.resumed

    def _go_through(self, running: Engine) -> None:
        """A VAE that fails on a worker is left to ComfyUI, and the journal keeps what was sampled until then."""
        try:
            running.run(self._attempt, self._needs_workers)
        except RequestError as error:
            if error.request not in spread.REQUESTS:
                raise
            running.give_back()
            with spread.left_to_host(self.task.vae, error):
                running.run(self._attempt, self._needs_workers)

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
            self._go_through(running)
            self.live.may_stop = False
            self.footage.segments.finish(self.live.check)
            if self.resumed and self.footage.sampled and not self.passes:
                self.journal.note("Nothing was sampled, because an earlier run of this job had finished every block.")
            counts = {"resumed_blocks": self.resumed, "window_passes": self.passes}
            return counts | running.report(as_planned=self.passes == len(task.plan.windows) * task.calls > 0)

    def finish(self) -> Result:
        try:
            return self.ending.result(self._on_pool())
        except BaseException as error:
            safe = self.ending.salvage()
            if isinstance(error, memory.InterruptProcessingException | InputError) or not isinstance(error, Exception):
                raise
            if not self._answered and (isinstance(error, RequestError) or mismatch.is_lasting(error)):
                safe = _ADVICE.format(self.task.models[0].name, mismatch.NEWER) + safe
            if is_out_of_memory(error) and not isinstance(error, WorkerError):  # ComfyUI goes by the class
                raise torch.OutOfMemoryError(f"ComfyUI's own process ran out of memory: {error}{safe}") from error
            kind = type(error) if isinstance(error, WorkerError | NotFiniteError) else RuntimeError
            kind = WorkerLostError if kind is MachineLostError else kind  # which is made of a text alone
            raise kind(f"{str(error) or type(error).__name__}{safe}") from error
