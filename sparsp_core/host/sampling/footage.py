"""What a run has made so far: its latents, the final segments, and drafts of the rest."""

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import av
import torch

from sparsp_core.denoise.streams import WithSound
from sparsp_core.host.decode.sound import soundtrack
from sparsp_core.host.sampling.task import Task
from sparsp_core.host.ui import painters
from sparsp_core.host.ui.live import Live
from sparsp_core.host.ui.output import Writer, entry
from sparsp_core.storage.jobs import Job
from sparsp_core.video.drafts import Draft, Drafts
from sparsp_core.video.stream import Segment, Segments


def _first_rows(task: Task) -> torch.Tensor:
    """The video before it is sampled, with continue_from in place."""
    recipe, streams = task.recipe, task.streams
    every = range(recipe.samples.shape[2])
    rows = streams.rows([recipe.samples, *streams.sound(recipe.parts[1:], every)], every)
    rows = torch.empty(rows.shape) if recipe.steps else rows.float().cpu().clone()
    if recipe.beginning is not None:
        given = range(recipe.beginning.shape[2])
        sound = [] if not recipe.sound or recipe.sound.beginning is None else [recipe.sound.beginning]
        rows[:, :, : len(given)] = streams.rows([recipe.beginning, *streams.sound(sound, given)], given)
    return rows


class Footage:
    """The first `done` blocks of `latents` are finished. `spans` are each block's frames, and `trimmed` have none."""

    def __init__(self, task: Task, live: Live, job: Job) -> None:
        self._task, self._live, self._job, self.done = task, live, job, 0
        self.faults: dict[str, str] = {}  # a note for each VAE that gave NaN, by its socket
        recipe, output = task.recipe, task.output
        self.latents, self._sound = _first_rows(task), None
        if task.audio_vae and isinstance(task.streams, WithSound):
            rest = (task.streams, self.latents, task.fps, output.settings.trim_latents)
            self._sound = soundtrack(task.audio_vae, recipe.video, *rest, functools.partial(self._nan, "audio_vae"))
        self.segments = Segments(
            output.segment_folder, task.fps, output.settings.crf, self._announce, self._sound, live.wait_for
        )
        self.spans = [self._frames(block) for block in range(len(task.plan.blocks))]
        shown = [span for span in self.spans if span]
        self.trimmed = len(self.spans) - len(shown)
        self._form = task.models[0].patcher.get_model_object("latent_format")
        rough, fine = functools.partial(painters.colours, self._form), painters.tiny_decoder(self._form)
        rate = self._sound.rate if self._sound else 0
        self.drafts = Drafts(output.segment_folder, task.fps, shown, rough, fine, live.draft, sample_rate=rate)

    def _announce(self, segment: Segment) -> None:
        self._job.keep_segment(segment.batch, segment.index, segment.path)
        self._live.segment(segment)

    def _nan(self, socket: str, seconds: float) -> None:
        if socket not in self.faults:
            lost = "black" if socket == "vae" else "silent"
            self.faults[socket] = note = (
                f"{socket} gave NaN or infinite values, first at {seconds:.1f} s, so the video is {lost} there. The "
                "latents are kept. Load another copy of that VAE, or start ComfyUI with --fp32-vae, and run again."
            )
            logging.warning("SparSP: %s", note)
            self._live.note(note)

    def nan_in_frame(self, frame: int) -> None:
        self._nan("vae", frame / self._task.fps)

    def _shown(self, block: int) -> range:
        """A block's latents that are in the video."""
        span = self._task.plan.blocks[block]
        return range(max(span.start, self._task.output.settings.trim_latents), min(span.stop, self._task.length))

    def _frames(self, block: int) -> range:
        frames, trim = self._task.recipe.video.frames, self._task.output.settings.trim_latents
        shown = self._shown(block)
        return range(frames(shown.start - trim), frames(shown.stop - trim))

    @property
    def final(self) -> int:
        """The blocks whose segments are written."""
        return len(self.segments.written) // len(self.latents)

    @property
    def sampled(self) -> bool:
        return self.done == len(self.spans)

    @property
    def whole(self) -> bool:
        return self.sampled and (bool(self._task.no_video) or self.trimmed + self.final == self.done)

    def predicted(self, block: int, steps: int, estimate: torch.Tensor | None) -> None:
        if estimate is not None and (shown := self._shown(block)):
            own = estimate.narrow(2, shown.start - self._task.plan.blocks[block].start, len(shown))
            own = own.to("cpu", copy=True)  # the sampler may write to it again
            self.drafts.predict(block - self.trimmed, steps, lambda: own)

    def finished(self, block: int) -> torch.Tensor | None:
        """The latents to decode, unless all of the block is trimmed."""
        self.done, recipe = max(self.done, block + 1), self._task.recipe
        if self._sound and isinstance(streams := self._task.streams, WithSound):
            self._sound.known = min(streams.length, streams.borders[self._task.plan.blocks[self.done - 1].stop])
        if not (shown := self._shown(block)):
            return None
        latents = self._task.streams.video(self.latents)[:, :, shown.start : shown.stop]
        if recipe.ends_clean:
            self.drafts.predict(block - self.trimmed, recipe.steps, lambda: self._form.process_in(latents))
        return latents

    def save(self, write: Writer) -> list[Path]:
        self.segments.close()
        if videos := self._task.output.save(self.segments, self._task.fps, write):
            self._job.forget_segments()
        self._live.update(videos=[entry(path, self._task.output.kind) for path in videos])
        return videos

    def save_with_drafts(self, drafts: Sequence[Draft], note: Callable[[str], None]) -> list[dict[str, str]]:
        """What is final must be kept even if this fails."""
        output, paths = self._task.output, []
        try:
            if drafts:
                self._live.update(text="Saving the draft")
                paths = output.save_with_drafts(self.segments, drafts, self._task.fps, self._live.check)
        except (OSError, av.FFmpegError) as error:
            note(f"The draft could not be saved: {error}")
        return [entry(path, output.kind) for path in paths]
