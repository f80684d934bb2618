"""What a run has made so far: its latents, the final segments, and drafts of the rest."""

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import av
import torch

from sparsp_core.blocks.streams import WithSound
from sparsp_core.engine.decoding.sound import soundtrack
from sparsp_core.sampling.job import VideoJob
from sparsp_core.storage.jobs import StoredJob
from sparsp_core.ui import previewers
from sparsp_core.ui.output import Writer, entry
from sparsp_core.ui.progress import StreamProgress
from sparsp_core.video.drafts import Draft, Drafts
from sparsp_core.video.stream import Segment, Segments


def _first_rows(job: VideoJob) -> torch.Tensor:
    """The video before it is sampled, with continue_from in place."""
    request, streams = job.request, job.streams
    every = range(request.samples.shape[2])
    rows = streams.rows([request.samples, *streams.sound(request.parts[1:], every)], every)
    rows = torch.empty(rows.shape) if request.steps else rows.float().cpu().clone()
    if request.beginning is not None:
        given = range(request.beginning.shape[2])
        sound = [] if not request.sound or request.sound.beginning is None else [request.sound.beginning]
        rows[:, :, : len(given)] = streams.rows([request.beginning, *streams.sound(sound, given)], given)
    return rows


class OutputBuffer:
    """A run's latents, segments and drafts so far.

    The first `done` blocks of `latents` are finished. `spans` are each block's frames, and the first `trimmed` blocks
    have none.
    """

    def __init__(self, job: VideoJob, progress: StreamProgress, stored: StoredJob) -> None:
        self._job, self._progress, self._stored, self.done = job, progress, stored, 0
        self.faults: dict[str, str] = {}  # a note for each VAE that gave NaN, by its socket
        request, output = job.request, job.output
        self.latents, self._sound = _first_rows(job), None
        if job.request.audio_vae and isinstance(job.streams, WithSound):
            rest = (job.streams, self.latents, job.fps, output.settings.trim_latents)
            self._sound = soundtrack(
                job.request.audio_vae, request.video, *rest, functools.partial(self._nan, "audio_vae")
            )
        self.segments = Segments(
            output.segment_folder, job.fps, output.settings.crf, self._announce, self._sound, progress.wait_for
        )
        self.spans = [self._frames(block) for block in range(len(job.plan.blocks))]
        shown = [span for span in self.spans if span]
        self.trimmed = len(self.spans) - len(shown)
        self._form = job.request.models[0].patcher.get_model_object("latent_format")
        rough, fine = functools.partial(previewers.colours, self._form), previewers.tiny_decoder(self._form)
        rate = self._sound.rate if self._sound else 0
        self.drafts = Drafts(output.segment_folder, job.fps, shown, rough, fine, progress.draft, sample_rate=rate)

    def _announce(self, segment: Segment) -> None:
        self._stored.keep_segment(segment.batch, segment.index, segment.path)
        self._progress.segment(segment)

    def _nan(self, socket: str, seconds: float) -> None:
        if socket not in self.faults:
            lost = "black" if socket == "vae" else "silent"
            self.faults[socket] = note = (
                f"{socket} gave NaN or infinite values, first at {seconds:.1f} s, so the video is {lost} there. The "
                "latents are kept. Load another copy of that VAE, or start ComfyUI with --fp32-vae, and run again."
            )
            logging.warning("SparSP: %s", note)
            self._progress.note(note)

    def nan_in_frame(self, frame: int) -> None:
        self._nan("vae", frame / self._job.fps)

    def _shown(self, block: int) -> range:
        """A block's latents that are in the video."""
        span = self._job.plan.blocks[block]
        return range(max(span.start, self._job.output.settings.trim_latents), min(span.stop, self._job.length))

    def _frames(self, block: int) -> range:
        frames, trim = self._job.request.video.frames, self._job.output.settings.trim_latents
        shown = self._shown(block)
        return range(frames(shown.start - trim), frames(shown.stop - trim))

    @property
    def final(self) -> int:
        """How many blocks have their segments written."""
        return len(self.segments.written) // len(self.latents)

    @property
    def sampled(self) -> bool:
        return self.done == len(self.spans)

    @property
    def whole(self) -> bool:
        return self.sampled and (bool(self._job.no_video) or self.trimmed + self.final == self.done)

    def predicted(self, block: int, steps: int, estimate: torch.Tensor | None) -> None:
        if estimate is not None and (shown := self._shown(block)):
            own = estimate.narrow(2, shown.start - self._job.plan.blocks[block].start, len(shown))
            own = own.to("cpu", copy=True)  # the sampler may write to it again
            self.drafts.predict(block - self.trimmed, steps, lambda: own)

    def finished(self, block: int) -> torch.Tensor | None:
        """Marks a block as finished, and returns its latents to decode, or None if all of it is trimmed."""
        self.done, request = max(self.done, block + 1), self._job.request
        if self._sound and isinstance(streams := self._job.streams, WithSound):
            self._sound.known = min(streams.length, streams.borders[self._job.plan.blocks[self.done - 1].stop])
        if not (shown := self._shown(block)):
            return None
        latents = self._job.streams.video(self.latents)[:, :, shown.start : shown.stop]
        if request.ends_clean:
            self.drafts.predict(block - self.trimmed, request.steps, lambda: self._form.process_in(latents))
        return latents

    def save(self, write: Writer) -> list[Path]:
        self.segments.close()
        if videos := self._job.output.save(self.segments, self._job.fps, write):
            self._stored.forget_segments()
        self._progress.update(videos=[entry(path, self._job.output.kind) for path in videos])
        return videos

    def save_with_drafts(self, drafts: Sequence[Draft], note: Callable[[str], None]) -> list[dict[str, str]]:
        """Saves the videos with their drafts. A failure is only noted, since what is final must still be kept."""
        output, paths = self._job.output, []
        try:
            if drafts:
                self._progress.update(text="Saving the draft")
                paths = output.save_with_drafts(self.segments, drafts, self._job.fps, self._progress.check)
        except (OSError, av.FFmpegError) as error:
            note(f"The draft could not be saved: {error}")
        return [entry(path, output.kind) for path in paths]
