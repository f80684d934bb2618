"""The job that works again on one scene of a finished video: a redo, or a further stage."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import comfy.utils
import torch
from torch import Tensor

from sparsp_core.blocks import timeline
from sparsp_core.errors import InputError
from sparsp_core.models.long_video import LongVideo
from sparsp_core.sampling import conditioning, guides, shot_prompts
from sparsp_core.sampling.edit_list import GUIDES, Scene
from sparsp_core.sampling.job import VideoJob
from sparsp_core.sampling.latents import Latent, latent_of
from sparsp_core.sampling.request import make_request
from sparsp_core.sampling.shot_prompts import Inputs, with_prompts


def _around_range(job: VideoJob) -> VideoJob:
    """Returns a redo's job with its windows moved, so that the last one that samples sees what follows the range."""
    request, blocks = job.asked, job.plan.settings
    step, free = request.video.round_latents, conditioning.free_latents(request)
    if job.plan.whole or not free:
        return job
    stop = min(job.length, free[-1] + 1 + min(blocks.context_latents, blocks.block_latents - 1))
    stop += (job.length - stop) % step
    given = stop + (free[0] - stop) // blocks.block_latents * blocks.block_latents
    if given < 1:
        return job
    sound = request.sound and replace(request.sound, beginning=request.sound.samples)
    return VideoJob(replace(request, beginning=request.samples[:, :, :given], sound=sound))


def _guides_for(inputs: Inputs, own: Tensor | None, picture: Tensor) -> Tensor | None:
    """Returns a shot's `own` LTX guides, unless they are for an earlier stage or its prompt does not place them."""
    tokens = guides.tokens_in(inputs["positive"])
    if not tokens or (own is not None and own.shape[3:] != picture.shape[3:]):
        return None
    if own is not None and math.prod(own.shape[2:]) == tokens:
        return comfy.utils.repeat_to_batch_size(own, len(picture))
    if inputs["redo"]:
        raise InputError(
            "positive has other guides than latent_image was made with. Connect the positive that made it, or one "
            "without guides."
        )
    return None


@dataclass(frozen=True)
class SceneJobs:
    """Makes the jobs for the scenes of one film. `first_guides` are handed on, for the take of the result."""

    video: LongVideo
    fps: float
    first_guides: Tensor | None = None

    def _prompts(self, scene: Scene, shots: Mapping[int, Inputs], guided: Collection[int]) -> Inputs:
        """Returns these shots' prompts, each at its own time, with the LTX guides of those that are `guided`."""
        video, starts = self.video, [*scene.shots, scene.latents]

        def fitted(shot: int) -> Inputs:
            overlap = video.least_latents * bool(shot)
            place = {"own": starts[shot + 1] - starts[shot] + overlap, "shift": starts[shot] - overlap}
            place |= {"length": scene.latents, "frames": video.frames(starts[shot]) - video.frames(overlap)}
            return with_prompts(shots[shot], lambda prompt: shot_prompts.placed(prompt, video, self.fps, **place))

        each = {shot: fitted(shot) for shot in shots}
        places = guides.joined([each[shot]["positive"] for shot in guided])
        seconds = [video.frames(starts[shot]) / self.fps for shot in shots][1:]
        prompts = ([own["positive"], own["negative"], *own["further_prompts"]] for own in each.values())
        positive, negative, *further = (
            [[text, guides.AppendedGuides.without(values) | places] for text, values in timeline.joined(alike, seconds)]
            for alike in zip(*prompts, strict=True)
        )
        return {"positive": positive, "negative": negative, "further_prompts": further}

    def _job(self, scene: Scene, inputs: Inputs, latent: Latent) -> VideoJob:
        changes: Inputs = {"output": replace(inputs["output"], fps=self.fps, trim_latents=scene.trim), "scene": scene}
        handed_on = {} if self.first_guides is None else {GUIDES: self.first_guides}
        changes |= {"latent_image": latent | handed_on, "continue_from": None}
        return VideoJob(make_request(**inputs | changes))

    def kept(self, scene: Scene, inputs: Inputs, streams: Sequence[Tensor]) -> VideoJob:
        """Returns a job that leaves the scene as it is: a redo of nothing, in no steps."""
        changes = {"sampling": replace(inputs["sampling"], sigmas=lambda _: torch.empty(0)), "redo": True}
        latent = latent_of(streams, [torch.zeros_like(each[:, :1]) for each in streams])
        return self._job(scene, inputs | changes | self._prompts(scene, {0: inputs}, ()), latent)

    def sampled(
        self,
        scene: Scene,
        shots: Sequence[Inputs],
        appended: Sequence[Tensor | None],
        streams: Sequence[Tensor],
        masks: Sequence[Tensor],
    ) -> VideoJob:
        """Returns the job for what the masks free. It has the models of the shot in which that is the most.

        `shots` has the inputs of each shot, or of one that serves for all, and `appended` their LTX guides, if known.
        """
        free = [float(part.sum()) for part in masks[0].tensor_split(list(scene.shots[1 : len(shots)]), 2)]
        main = shots[free.index(max(free))]
        sampled = {shot: shots[shot] for shot, some in enumerate(free) if some} or {0: main}
        found = {shot: _guides_for(shots[shot], appended[shot], streams[0]) for shot in sampled} if appended else {}
        if guided := {shot: own for shot, own in found.items() if own is not None}:
            behind = torch.cat([own.to(masks[0]) for own in guided.values()], 2)
            streams = [torch.cat([streams[0], behind[:, :-1].to(streams[0])], 2), *streams[1:]]
            masks = [torch.cat([masks[0], behind[:, -1:]], 2), *masks[1:]]
        latent = latent_of(streams, None if all(mask.min() == 1 for mask in masks) and not guided else masks)
        job = self._job(scene, main | self._prompts(scene, sampled, guided), latent)
        return _around_range(job) if main["redo"] else job
