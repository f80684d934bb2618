"""A sampler node's run on the pool, across its sessions and faults."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import comfy.model_management as memory
import torch

from sparsp_core.blocks import timeline
from sparsp_core.blocks.queue import NotFiniteError
from sparsp_core.engine.decoding import parallel_vae
from sparsp_core.engine.request import SampleRequest
from sparsp_core.engine.sample_engine import SampleEngine
from sparsp_core.engine.session import Session
from sparsp_core.errors import InputError, MachineLostError, RequestError, WorkerError, WorkerLostError
from sparsp_core.models import mismatch
from sparsp_core.out_of_memory import is_out_of_memory
from sparsp_core.sampling import journals
from sparsp_core.sampling.attempt import Attempt, Counts, ShotGroup
from sparsp_core.sampling.film import Film
from sparsp_core.sampling.finalise import Finaliser, Result
from sparsp_core.sampling.job import VideoJob
from sparsp_core.sampling.output_buffer import OutputBuffer
from sparsp_core.ui.progress import StreamProgress

_ADVICE = (
    "\nIf a stock sampler runs this workflow, SparSP's adapter does not fit this ComfyUI's {}. {} SparSP Model with a "
    "stock sampler runs it as it is, on one card."
)


def run(jobs: Sequence[VideoJob]) -> Result:
    """Samples, decodes and saves the video of a film's jobs."""
    with (
        StreamProgress(memory.throw_exception_if_processing_interrupted) as progress,
        journals.opened(jobs, progress) as film,
    ):
        return _Run(film, progress).finish()


def _joined(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the last session's report, with the times and notes of all."""
    *earlier, last = reports
    for report in earlier:
        for key in ("sampling_seconds", "estimated_seconds", "simulated_seconds"):
            last[key] = round(last[key] + report[key], 3)
        for total, worker in zip(last["workers"], report["workers"], strict=False):
            total |= {key: total[key] + worker[key] for key in ("compute_s", "transfer_s", "wait_s")}
    return last | {"notes": list(dict.fromkeys(note for report in reports for note in report["notes"]))}


class _Run:
    """One run of a film. It has a session for each group of shots with the same models, and another after a fault."""

    def __init__(self, film: Film, progress: StreamProgress) -> None:
        self.film, self.progress, self._counts = film, progress, Counts()
        stored, self._note = journals.stored_job(film), film.journals[0].note
        film.first.output.delete_old_segments()
        self.buffer = OutputBuffer(film, progress, stored)
        self.finaliser = Finaliser(film, self.buffer, stored, progress)
        self._group = ShotGroup(film)
        for job in (shot.job for shot in film.shots if not shot.job.request.redo):
            seconds = job.request.video.last_frame(job.length - 1) / job.fps
            for note in (note for prompt in job.request.prompts for note in timeline.unused(prompt, seconds)):
                self._note(note)
        progress.update(notes=film.notes)
        spared = journals.check_room(film, self.buffer, stored)
        for journal in film.journals:
            journal.on_note, journal.spared_bytes = progress.note, spared
        journals.store_prompt(film, stored, progress)
        for note in () if any(journal.begun for journal in film.journals) else journals.why_it_starts_over(stored):
            self._note(note)

    def _stopping(self) -> bool:
        """Whether a Stop takes effect, which it does only once there is something to keep."""
        return self.progress.stopping and (self.buffer.drafts.has_beginning or self.buffer.done > self.buffer.trimmed)

    def _needs_workers(self) -> bool:
        decodes = self._group.workload.vae and not self.progress.stopping_decoder
        to_show = self.buffer.done - self.buffer.trimmed if decodes else 0
        return not (self._stopping() or self.buffer.sampled) or self.buffer.segments.begun < to_show

    def _attempt(self, session: Session) -> None:
        Attempt(self.film, self._group, self.buffer, self.progress, self._counts, session).run(self._stopping)

    def _sample_and_decode(self, engine: SampleEngine) -> None:
        """Samples and decodes. A VAE that fails on a worker is left to ComfyUI, and the journal keeps the work."""
        try:
            engine.sample(self._attempt, self._needs_workers)
        except RequestError as error:
            if error.request not in parallel_vae.REQUESTS:
                raise
            engine.give_back()
            with parallel_vae.left_to_host(self.film.first.request.vae, error):
                engine.sample(self._attempt, self._needs_workers)

    def _began_with(self) -> str | None:
        kept = (shot.journal.kept("attention", released="sparse") for shot in self._group.shots)
        return next(filter(None, kept), None)

    def _request(self) -> SampleRequest:
        return dataclasses.replace(self._group.lead.request, pool=self.film.first.request.pool)

    def _on_pool(self) -> dict[str, Any]:
        counts, reports = self._counts, []
        with SampleEngine(self._request(), self._group.workload, self.progress, self._began_with) as engine:
            self._sample_and_decode(engine)
            while not self.buffer.sampled and self._needs_workers():
                reports.append(engine.report(as_planned=False))
                self._group = ShotGroup(self.film)
                engine.change(self._request(), self._group.workload)
                self._sample_and_decode(engine)
            self.progress.may_stop = False
            self.buffer.segments.finish(self.progress.check)
            if (resumed := sum(counts.resumed.values())) and self.buffer.sampled and not counts.passes:
                self._note("Nothing was sampled, because an earlier run of this job had finished every block.")
            reports.append(engine.report(as_planned=counts.passes == sum(s.job.passes for s in self._group.shots) > 0))
            return {"resumed_blocks": resumed, "window_passes": counts.passes} | _joined(reports)

    def finish(self) -> Result:
        try:
            return self.finaliser.result(self._on_pool())
        except BaseException as error:
            safe = self.finaliser.salvage()
            if isinstance(error, memory.InterruptProcessingException | InputError) or not isinstance(error, Exception):
                raise
            if not self._counts.answered and (isinstance(error, RequestError) or mismatch.is_lasting(error)):
                safe = _ADVICE.format(self._group.lead.request.models[0].name, mismatch.NEWER) + safe
            if is_out_of_memory(error) and not isinstance(error, WorkerError):  # ComfyUI goes by the class
                raise torch.OutOfMemoryError(f"ComfyUI's own process ran out of memory: {error}{safe}") from error
            kind = type(error) if isinstance(error, WorkerError | NotFiniteError) else RuntimeError
            kind = WorkerLostError if kind is MachineLostError else kind  # which can be made from a text alone
            raise kind(f"{str(error) or type(error).__name__}{safe}") from error
