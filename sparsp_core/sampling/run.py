"""A sampler node's run on the pool: the queue of blocks, and the stream that decodes them."""

import functools
from collections.abc import Callable
from typing import Any

import comfy.model_management as memory
import torch

from sparsp_core.blocks import timeline
from sparsp_core.blocks.queue import BlockQueue, NotFiniteError
from sparsp_core.engine.decoding import parallel_vae
from sparsp_core.engine.sample_engine import SampleEngine
from sparsp_core.engine.session import Session
from sparsp_core.errors import InputError, MachineLostError, RequestError, WorkerError, WorkerLostError
from sparsp_core.models import mismatch
from sparsp_core.out_of_memory import is_out_of_memory
from sparsp_core.planner.schedule import Schedule
from sparsp_core.pool.model_requests import Decode
from sparsp_core.sampling import journals
from sparsp_core.sampling.denoiser import PoolDenoiser
from sparsp_core.sampling.finalise import Finaliser, Result
from sparsp_core.sampling.job import VideoJob
from sparsp_core.sampling.output_buffer import OutputBuffer
from sparsp_core.sampling.steps import StepProgress
from sparsp_core.storage.jobs import StoredJob
from sparsp_core.storage.journal import Journal
from sparsp_core.ui.progress import StreamProgress
from sparsp_core.video.stream import Stream

_DECODING = "Decoding the finished blocks"
_ADVICE = (
    "\nIf a stock sampler runs this workflow, SparSP's adapter does not fit this ComfyUI's {}. {} SparSP Model with a "
    "stock sampler runs it as it is, on one card."
)


def run(job: VideoJob) -> Result:
    """Samples, decodes and saves a job's video."""
    with (
        StreamProgress(memory.throw_exception_if_processing_interrupted) as progress,
        journals.opened(job, progress) as (job, journal),
    ):
        return _Run(job, journal, progress).finish()


class _Run:
    """One run of a job, across the pool's faults. Each session starts the video over, helped by the journal."""

    def __init__(self, job: VideoJob, journal: Journal, progress: StreamProgress) -> None:
        self.job, self.journal, self.progress, request = job, journal, progress, job.request
        stored = StoredJob(journal.folder)
        job.output.delete_old_segments()
        self.buffer = OutputBuffer(job, progress, stored)
        self.finaliser = Finaliser(job, self.buffer, journal, stored, progress)
        self._workload = job.workload()
        self.vae = self._workload.vae
        self.passes = self.resumed = 0
        self._answered = False  # whether a model call has come back from the workers
        seconds = request.video.last_frame(job.length - 1) / job.fps
        unused = [note for prompt in request.prompts for note in timeline.unused(prompt, seconds)]
        for note in dict.fromkeys(unused):
            journal.note(note)
        progress.update(notes=[*job.notes, *journal.notes])
        journal.on_note, journal.spared_bytes = progress.note, journals.check_room(job, self.buffer, stored)
        journals.store_prompt(job, stored, progress)
        for note in () if journal.begun else journals.why_it_starts_over(stored):
            journal.note(note)

    def _stopping(self) -> bool:
        """Whether a Stop takes effect, which it does only once there is something to keep."""
        return self.progress.stopping and (self.buffer.drafts.has_beginning or self.buffer.done > self.buffer.trimmed)

    @property
    def _sampled(self) -> bool:
        return self._stopping() or self.buffer.sampled

    def _needs_workers(self) -> bool:
        to_show = self.buffer.done - self.buffer.trimmed if self.vae and not self.progress.stopping_decoder else 0
        return not self._sampled or self.buffer.segments.begun < to_show

    def _attempt(self, session: Session) -> None:
        job, request, buffer, blocks = self.job, self.job.request, self.buffer, len(self.job.plan.blocks)
        if choice := session.plan.timed_choice:
            self.journal.choice("attention", choice, released="sparse")
        self.progress.may_stop = True
        steps_shown = StepProgress(self.progress, session, job, [len(span) for span in buffer.spans])
        stream = self.vae and Stream(
            buffer.segments,
            self.vae.decoder(
                session.handle, session.plan.layout, session.plan.work.decoding, self.journal.note, buffer.nan_in_frame
            ),
            request.video.frames,
            session.pool.wake,
            lambda: self.progress.stopping_decoder,
        )
        passed = 0

        def stepped(block: int, steps: int, estimate: torch.Tensor | None) -> None:
            self._answered |= estimate is not None
            steps_shown.step(block, steps, estimate)
            buffer.predicted(block, steps, estimate)

        def finished(block: int) -> None:
            nonlocal passed
            passed, latents = block + 1, buffer.finished(block)
            steps_shown.step(block, max(1, request.steps))
            if stream and passed == blocks:  # now, since a decoder in this process keeps it waiting
                self.progress.update(phase="decoding", text=_DECODING)
            if stream and latents is not None:
                stream.add(latents, last=passed == blocks)

        def wait() -> None:
            steps_shown.show(buffer.final)
            buffer.drafts.pump(buffer.final, session.estimated_seconds)
            session.pool.pump()
            if stream:
                stream.pump()

        if not request.steps:
            buffer.done = blocks
        if not self._sampled:
            self._sample(session, stepped, finished, wait)
            session.pool.void(spare=Decode)  # after a Stop, model calls are still on their way
            if buffer.sampled:
                self.journal.keep_only_blocks()
        if stream and buffer.done > buffer.trimmed:
            self.progress.update(phase="decoding", text=_DECODING)
        for block in range(passed, buffer.done):  # those that an earlier session finished
            self.progress.check()
            finished(block)
        steps_shown.show(buffer.final, now=True)
        if stream:
            stream.drain(wait)
        self.progress.may_stop = False
        if self.progress.stopping_decoder:
            session.pool.void()
        steps_shown.show(buffer.final, now=True)

    def _sample(
        self,
        session: Session,
        stepped: Callable[[int, int, torch.Tensor | None], None],
        finished: Callable[[int], None],
        wait: Callable[[], None],
    ) -> None:
        schedule = Schedule(self.job.plan, session.layout.stages)
        if self.vae:
            schedule.hurry_first_block(self.job.calls)
        denoiser = PoolDenoiser(self.job, self.buffer.latents, session, self.journal, stepped)
        rows = self.buffer.latents
        stateful = self.job.calls * any(model.patches.wrapped for model in self.job.request.models)
        queue = BlockQueue(self.job.plan, schedule, denoiser, self.journal, rows, finished, self.job.streams, stateful)
        try:
            queue.run(wait, self._stopping)
            denoiser.finish()
        finally:
            denoiser.close(complete=queue.done == len(self.job.plan.blocks))
            self.passes += queue.passes - denoiser.replayed
            self.resumed = queue.resumed

    def _sample_and_decode(self, engine: SampleEngine) -> None:
        """Samples and decodes. A VAE that fails on a worker is left to ComfyUI, and the journal keeps the work."""
        try:
            engine.sample(self._attempt, self._needs_workers)
        except RequestError as error:
            if error.request not in parallel_vae.REQUESTS:
                raise
            engine.give_back()
            with parallel_vae.left_to_host(self.job.request.vae, error):
                engine.sample(self._attempt, self._needs_workers)

    def _on_pool(self) -> dict[str, Any]:
        job = self.job
        began_with = functools.partial(self.journal.kept, "attention", released="sparse")
        with SampleEngine(job.request, self._workload, self.progress, began_with) as engine:
            self._sample_and_decode(engine)
            self.progress.may_stop = False
            self.buffer.segments.finish(self.progress.check)
            if self.resumed and self.buffer.sampled and not self.passes:
                self.journal.note("Nothing was sampled, because an earlier run of this job had finished every block.")
            counts = {"resumed_blocks": self.resumed, "window_passes": self.passes}
            return counts | engine.report(as_planned=self.passes == len(job.plan.windows) * job.calls > 0)

    def finish(self) -> Result:
        try:
            return self.finaliser.result(self._on_pool())
        except BaseException as error:
            safe = self.finaliser.salvage()
            if isinstance(error, memory.InterruptProcessingException | InputError) or not isinstance(error, Exception):
                raise
            if not self._answered and (isinstance(error, RequestError) or mismatch.is_lasting(error)):
                safe = _ADVICE.format(self.job.request.models[0].name, mismatch.NEWER) + safe
            if is_out_of_memory(error) and not isinstance(error, WorkerError):  # ComfyUI goes by the class
                raise torch.OutOfMemoryError(f"ComfyUI's own process ran out of memory: {error}{safe}") from error
            kind = type(error) if isinstance(error, WorkerError | NotFiniteError) else RuntimeError
            kind = WorkerLostError if kind is MachineLostError else kind  # which can be made from a text alone
            raise kind(f"{str(error) or type(error).__name__}{safe}") from error
