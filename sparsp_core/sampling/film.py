"""A film while it is sampled: each shot's latents and journal, in scenes. A single video is a film of one shot."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparsp_core.blocks import colour, timeline
from sparsp_core.blocks.colour import ColourHold
from sparsp_core.blocks.streams import WithSound, last_along
from sparsp_core.sampling import conditioning, edit_list
from sparsp_core.sampling.job import VideoJob
from sparsp_core.storage.journal import Journal


class Shot:
    """A job with its `rows` of latents, of which the first `done` blocks are finished. It may continue `previous`.

    `origin` is the place of its first latent in its scene, and `sound_origin` that of its first frame of sound.
    """

    def __init__(self, job: VideoJob, journal: Journal, previous: "Shot | None") -> None:
        self.job, self.journal, self.previous, self.done = job, journal, previous, 0
        self.origin: int = previous.origin + previous.job.length - job.continued if previous else 0
        heard = previous.sound_origin + previous.job.sound_frames if previous else 0
        self.sound_origin: int = heard - self.sound_border(job.continued)
        request, streams, every = job.request, job.streams, range(job.request.samples.shape[2])
        rows = streams.rows([request.samples, *streams.sound(request.parts[1:], every)], every)
        self.rows = torch.empty(rows.shape) if request.steps else rows.float().cpu().clone()
        if request.beginning is not None:
            sound = request.sound.beginning if request.sound else None
            self._begin_with([request.beginning, *([] if sound is None else [sound])])
        self._hold: ColourHold | None = None

    def _begin_with(self, parts: Sequence[Tensor]) -> None:
        streams, given = self.job.streams, range(parts[0].shape[2])
        self.rows[:, :, : len(given)] = streams.rows([parts[0], *streams.sound(parts[1:], given)], given)

    @property
    def sampled(self) -> bool:
        return self.done == len(self.job.plan.blocks)

    @property
    def journalled(self) -> bool:
        """Whether it can be finished without its models."""
        plan = self.job.plan
        return not self.job.passes or all(map(self.journal.block, range(plan.given, len(plan.blocks))))

    def sound_border(self, latent: int) -> int:
        streams = self.job.streams
        return min(streams.length, streams.borders[latent]) if isinstance(streams, WithSound) else 0

    def parts(self, latents: range, rows: Tensor | None = None) -> list[Tensor]:
        """Returns the picture and any sound of these latents, from its own rows or from others like them."""
        streams, rows = self.job.streams, self.rows if rows is None else rows
        picture, *sound = streams.parts(rows[:, :, latents.start : latents.stop], latents)
        frames = self.sound_border(latents.stop) - self.sound_border(latents.start)
        return [picture, *(each.narrow(streams.axis, 0, frames) for each in sound if isinstance(streams, WithSound))]

    def begin(self) -> None:
        """Takes the end of the shot before, which is finished by now."""
        job, blocks = self.job, self.job.plan.settings
        hold = ColourHold(job.request.blocks.hold_colour, inherited=blocks.context_mode == "chain")
        self._hold = hold if hold.strength and not job.request.redo else None
        if not (before := self.previous):
            return
        picture, *sound = before.parts(range(before.job.length))
        end = [0] * blocks.anchor + list(range(blocks.anchor - job.continued, 0))
        if isinstance(job.streams, WithSound):
            sound = [last_along(sound[0], job.streams.axis, self.sound_border(job.continued))]
        self._begin_with([picture[:, :, end], *sound])
        if self._hold and before._hold:
            self._hold = ColourHold(hold.strength, hold.inherited, before._hold.reference)

    def _prompt_changes(self, span: range) -> bool:
        request = self.job.request
        cues = [timeline.cue(values) for _, values in request.positive]
        start, end = (request.video.last_frame(n) / self.job.fps for n in (max(0, span.start - 1), span.stop - 1))
        return timeline.shares(cues, start) != timeline.shares(cues, end)

    def finish(self, block: int) -> None:
        """Takes a block that its sampler has just put into `rows`. The journal keeps it as it was before this."""
        job, span = self.job, self.job.plan.blocks[block]
        rows, given = self.rows[:, :, span.start : span.stop], block < job.plan.given
        if (job.request.redo or self._hold) and span.start >= job.continued:
            masks = job.streams.cut(self._masks, span)
            if self._hold:
                self._hold = self._hold.correct(
                    job.streams.video(rows), masks[0] * (not given), self._prompt_changes(span)
                )
            else:
                parts = job.streams.cut(job.request.parts, span)
                free = job.streams.rows([mask.expand_as(part) for mask, part in zip(masks, parts, strict=True)], span)
                rows.copy_(rows.where(free.cpu() > 0, job.streams.rows(parts, span).to(rows)))
        if job.request.redo and block + 1 == len(job.plan.blocks) and self._free:
            colour.match_ends(job.streams.video(self.rows)[:, :, : job.length], self._free)
        self.done = max(self.done, block + 1)

    @functools.cached_property
    def _masks(self) -> list[Tensor]:
        return conditioning.noise_masks(self.job.request)

    @functools.cached_property
    def _free(self) -> list[int]:
        """The latents that a redo makes again."""
        return conditioning.free_latents(self.job.request) if self.job.request.redo else []

    @functools.cached_property
    def pictures(self) -> list[tuple[int, float]]:
        """The latents that it was given as pictures, now or in an earlier run, by their place in the scene."""
        request = self.job.request
        found = dict(request.scene.pictures if request.scene else ())
        found |= () if request.redo else conditioning.pictures(request)
        return [(self.origin + latent, mask) for latent, mask in found.items() if latent >= self.job.continued]

    def final_blocks(self, finished: int) -> int:
        """How many of the `finished` blocks will not change. A redone range is matched to its ends once it is whole."""
        blocks = self.job.plan.blocks
        waits = (free := self._free) and finished < len(blocks)
        return sum(block.stop <= free[0] for block in blocks[:finished]) if waits else finished


class Film:
    """The shots, and the same in `scenes`. A scene is a shot after a cut, with those that continue from it."""

    def __init__(self, jobs: Sequence[VideoJob], journals: Sequence[Journal]) -> None:
        self.scenes: list[list[Shot]] = []
        for job, journal in zip(jobs, journals, strict=True):
            previous = self.scenes[-1][-1] if job.continued else None
            self.scenes += [] if previous else [[]]
            self.scenes[-1].append(Shot(job, journal, previous))
        self.shots, self.journals = list(itertools.chain(*self.scenes)), journals
        self.first, self.lead = jobs[0], max(jobs, key=lambda job: job.passes * job.grid.tokens)

    @property
    def one_shot(self) -> bool:
        scene = self.first.request.scene
        return len(self.shots) == 1 and (not scene or len(scene.shots) == 1)

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for shot in self.shots for note in (*shot.job.notes, *shot.journal.notes)))

    def so_far(self, rows: Sequence[Tensor] | None = None) -> tuple[list[Tensor], list[edit_list.Scene]]:
        """Returns the streams and scenes that are finished without a gap. `rows` may stand in for each shot's own."""
        pieces, scenes = list[list[Tensor]](), list[edit_list.Scene]()
        for index, shot in enumerate(self.shots):
            job, trim = shot.job, shot.job.output.settings.trim_latents
            own = range(job.continued, job.plan.blocks[shot.done - 1].stop if shot.done else 0)
            if own and (own.stop > trim or not index):
                shown = own if self.one_shot else own[: job.length - own.start]
                pieces.append(shot.parts(shown, rows[index] if rows else None))
                latents = shot.origin + min(own.stop, job.length)
                if shot.previous:
                    scene = scenes.pop()
                    scene = replace(
                        scene, shots=[*scene.shots, scene.latents], pictures=[*scene.pictures, *shot.pictures]
                    )
                else:
                    scene = replace(job.request.scene or edit_list.Scene(0), trim=trim, pictures=shot.pictures)
                scenes.append(scene.up_to(latents, shot.sound_origin + shot.sound_border(own.stop)))
            if not shot.sampled:
                break
        axes = (2, getattr(self.first.streams, "axis", 2))
        return [torch.cat(own, axis) for own, axis in zip(zip(*pieces, strict=True), axes, strict=False)], scenes
