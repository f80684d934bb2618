"""What a run shows of its film so far: the final segments with their sound, and drafts of the rest."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import torch

from sparsp_core.blocks.streams import WithSound
from sparsp_core.engine.decoding.sound import soundtrack
from sparsp_core.sampling.film import Film, Shot
from sparsp_core.storage.jobs import StoredJob
from sparsp_core.ui import previewers
from sparsp_core.ui.output import Writer, entry
from sparsp_core.ui.progress import StreamProgress
from sparsp_core.video.drafts import Draft, Drafts
from sparsp_core.video.sound import Soundtrack
from sparsp_core.video.stream import Segment, Segments


@dataclass(frozen=True)
class FilmBlock:
    """A shot's block `index`, with those of its `latents` that are in the video, and their `frames` in the film."""

    shot: Shot
    index: int
    scene: int
    latents: range
    frames: range

    @property
    def picture(self) -> torch.Tensor:
        return self.shot.job.streams.video(self.shot.rows)[:, :, self.latents.start : self.latents.stop]


def _blocks(film: Film) -> list[FilmBlock]:
    """Lists the blocks that have frames, and the first shot's that are trimmed."""
    found, frames = list[FilmBlock](), film.first.request.video.frames
    for number, scene in enumerate(film.scenes):
        trim, first = scene[0].job.output.settings.trim_latents, found[-1].frames.stop if found else 0
        for shot in scene:
            for index, span in enumerate(shot.job.plan.blocks):
                shown = range(max(span.start, shot.job.continued, trim - shot.origin), min(span.stop, shot.job.length))
                if shown or shot is film.shots[0]:
                    own = range(*(first + frames(shot.origin + n - trim) for n in (shown.start, shown.stop)))
                    found.append(FilmBlock(shot, index, number, shown, own))
    return found


class OutputBuffer:
    """A run's segments and drafts so far. Its `blocks` are numbered through the film; the first `trimmed` show nothing.

    `cuts` has each scene's first frame.
    """

    def __init__(self, film: Film, progress: StreamProgress, stored: StoredJob) -> None:
        self._film, self._job, self._progress, self._stored = film, film.first, progress, stored
        self.faults: dict[str, str] = {}  # a note for each VAE that gave NaN, by its socket
        job, output, self.blocks = film.first, film.first.output, _blocks(film)
        self.numbers = {(block.shot, block.index): number for number, block in enumerate(self.blocks)}
        self.spans = [block.frames for block in self.blocks]
        self.cuts = list({block.scene: block.frames.start for block in reversed(self.blocks)}.values())[::-1]
        self._sounds = list[torch.Tensor]()  # each scene's latents
        self._sound = self._soundtrack()
        self.segments = Segments(
            output.segment_folder, job.fps, output.settings.crf, self._announce, self._sound, progress.wait_for
        )
        shown = [span for span in self.spans if span]
        self.trimmed = len(self.spans) - len(shown)
        self._form = job.request.models[0].patcher.get_model_object("latent_format")
        rough, fine = functools.partial(previewers.colours, self._form), previewers.tiny_decoder(self._form)
        rate = self._sound.rate if self._sound else 0
        self.drafts = Drafts(output.segment_folder, job.fps, shown, rough, fine, progress.draft, sample_rate=rate)

    def _soundtrack(self) -> Soundtrack | None:
        request, streams = self._job.request, self._job.streams
        if not (request.audio_vae and request.sound and isinstance(streams, WithSound)):
            return None
        for scene in self._film.scenes:
            shape = list(request.sound.samples.shape)
            shape[streams.axis] = scene[-1].sound_origin + scene[-1].job.sound_frames
            self._sounds.append(torch.zeros(shape))
        trims = [scene[0].job.output.settings.trim_latents for scene in self._film.scenes]
        scenes, on_nan = (
            list(zip(self._sounds, self.cuts, trims, strict=True)),
            functools.partial(self._nan, "audio_vae"),
        )
        return soundtrack(request.audio_vae, request.video, scenes, self._job.fps, on_nan)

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

    def nan_in_frame(self, scene: int, frame: int) -> None:
        self._nan("vae", (self.cuts[scene] + frame) / self._job.fps)

    @property
    def done(self) -> int:
        """How many blocks are finished without a gap."""
        return next((n for n, block in enumerate(self.blocks) if block.index >= block.shot.done), len(self.blocks))

    @property
    def final(self) -> int:
        """How many blocks have their segments written."""
        return len(self.segments.written) // len(self._job.request.samples)

    @property
    def sampled(self) -> bool:
        return all(shot.sampled for shot in self._film.shots)

    @property
    def whole(self) -> bool:
        return self.sampled and (bool(self._job.no_video) or self.trimmed + self.final == self.done)

    def predicted(self, number: int, steps: int, estimate: torch.Tensor | None) -> None:
        if estimate is not None and (block := self.blocks[number]).latents:
            first = block.latents.start - block.shot.job.plan.blocks[block.index].start
            own = estimate.narrow(2, first, len(block.latents)).to(
                "cpu", copy=True
            )  # the sampler may write to it again
            self.drafts.predict(number - self.trimmed, steps, lambda: own)

    def finished(self, shot: Shot, index: int) -> None:
        """Takes a shot's block that is finished, for its draft and its sound."""
        span, job = shot.job.plan.blocks[index], shot.job
        if self._sound and isinstance(job.streams, WithSound) and span.start >= job.continued:
            scene = next(n for n, shots in enumerate(self._film.scenes) if shot in shots)
            start, stop = (shot.sound_origin + shot.sound_border(latent) for latent in (span.start, span.stop))
            self._sounds[scene].narrow(job.streams.axis, start, stop - start).copy_(shot.parts(span)[1])
            self._sound.scenes[scene].known = max(stop, self._sound.scenes[scene].known)
        if (number := self.numbers.get((shot, index))) is not None and self.spans[number] and job.request.ends_clean:
            steps = self._film.lead.request.steps
            self.drafts.predict(
                number - self.trimmed, steps, lambda: self._form.process_in(self.blocks[number].picture)
            )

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
