"""What a finished video's LATENT records about it, its frame rate and cuts, and the mask that redoes a range of it."""

import dataclasses
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsp_core import comfy_compat, limits
from sparsp_core.blocks.timeline import FPS_KEY
from sparsp_core.errors import InputError
from sparsp_core.models import registry
from sparsp_core.models.long_video import LongVideo
from sparsp_core.sampling.latents import Latent, streams_of

KEY, REDO = "sparsp_edit_list", "sparsp_redo"
GUIDES = "sparsp_guides"  # the first shot's LTX guides, for a redo, in which the film takes the place of its latent
_COMMON_FPS = (24, 25, 30, 48, 50, 60)


@dataclass(frozen=True)
class Scene:
    """What lies between two cuts: so many `latents` and frames of `sound`, of which the first `trim` are not shown.

    `shots` has the first latent of each of its shots, and `pictures` each latent that was given, with its mask.
    """

    latents: int
    sound: int = 0
    trim: int = 0
    shots: Sequence[int] = (0,)
    pictures: Sequence[tuple[int, float]] = ()

    def up_to(self, latents: int, sound: int) -> "Scene":
        pictures = [(latent, mask) for latent, mask in self.pictures if latent < latents]
        return Scene(latents, sound, self.trim, [start for start in self.shots if start < latents], pictures)


def record(fps: float, scenes: list[Scene], guides: int) -> dict[str, Any]:
    """The LATENT's entry, as plain data. `guides` are LTX's latents behind the video."""
    listed = json.loads(json.dumps([dataclasses.asdict(scene) for scene in scenes]))
    return {KEY: {"fps": fps, "scenes": listed, "guides": guides}}


def shots_in(latent: Latent | None) -> int:
    return sum(len(scene["shots"]) for scene in latent[KEY]["scenes"]) if latent and KEY in latent else 1


def unmarked(latent: Latent) -> Latent:
    return {key: value for key, value in latent.items() if key not in (KEY, REDO, GUIDES)}


def _likely_fps(video: LongVideo, latents: int, sound: int) -> float:
    """Returns the common frame rate at which these latents last as long as their sound, or else the model's own."""
    gaps = {fps: abs(video.sound_frames(latents, fps) - sound) for fps in (video.fps, *_COMMON_FPS)}
    best = min(gaps, key=gaps.__getitem__)
    return best if gaps[best] <= 1 else video.fps


class EditList:
    """A LATENT's scenes. One that records none, or was cut to another length since, is one scene."""

    def __init__(self, latent: Latent, socket: str = "samples") -> None:
        self.streams = picture, *sound = streams_of(latent["samples"])
        if picture.ndim != 5:
            raise InputError(f"{socket} is not a video's latent.")
        self.video: LongVideo = registry.video_of(picture.shape[1], bool(sound))
        limits.check_latent(picture.shape, self.video.pixels_per_cell)
        self.axis, length = self.video.sound.axis if self.video.sound else 2, picture.shape[2]
        heard, found = sound[0].shape[self.axis] if sound else 0, latent.get(KEY, {})
        self.fps = float(found.get("fps") or latent.get(FPS_KEY) or _likely_fps(self.video, length, heard))
        self.scenes = [Scene(**scene) for scene in found.get("scenes", ())]
        self.guides = length - sum(scene.latents for scene in self.scenes)
        if self.guides not in (0, found.get("guides", 0)):
            if len(self.scenes) > 1:
                raise InputError(
                    f"{socket} is a film of {length - self.guides} latents that now has {length}, so its cuts are "
                    "lost. Connect it with its length unchanged."
                )
            self.scenes, self.guides = [Scene(length)], 0
        if len(self.scenes) == 1:
            self.scenes = [dataclasses.replace(self.scenes[0], sound=heard)]
        if heard and heard != sum(scene.sound for scene in self.scenes):
            raise InputError(f"{socket} is a film whose sound has another length now, so its cuts are lost.")
        inside = (
            latent in range(scene.latents)
            for scene in self.scenes
            for latent in (scene.trim, *scene.shots, *(given for given, *_ in scene.pictures))
        )
        if not 1 <= self.fps <= 240 or not all(inside):
            raise InputError(f"{socket} records a frame rate or cuts that no video can have.")

    def split(self, streams: list[Tensor]) -> list[list[Tensor]]:
        """Cuts the latents, or masks of their size, into each scene's streams."""
        pictures = streams[0].split([*(scene.latents for scene in self.scenes), self.guides], 2)[:-1]
        sounds = [each.split([scene.sound for scene in self.scenes], self.axis) for each in streams[1:]]
        return [list(own) for own in zip(pictures, *sounds, strict=True)]

    @property
    def first_frames(self) -> list[int]:
        """The first frame of each scene, and then the number of frames."""
        return [0, *itertools.accumulate(self.video.frames(scene.latents - scene.trim) for scene in self.scenes)]


def redo(latent: Latent, start: float, end: float) -> Latent:
    """Returns the LATENT with a mask that frees the latents and sound of this range, but for given pictures."""
    edit = EditList(latent)
    seconds, frames = edit.first_frames[-1] / edit.fps, edit.video.frames
    if not 0 <= start < min(end, seconds):
        raise InputError(
            f"start_seconds is {start:g} and end_seconds {end:g}. Start at 0 or later, and before both end_seconds "
            f"and the video's end at {seconds:.2f} s."
        )
    first = math.floor(start * edit.fps + 1e-6)
    stop = max(first + 1, math.ceil(min(end, seconds) * edit.fps - 1e-6))
    masks = [torch.zeros(len(each), 1, *each.shape[2:]) for each in edit.streams]
    for scene, origin, (picture, *sound) in zip(edit.scenes, edit.first_frames, edit.split(masks), strict=False):
        shown = range(scene.latents - scene.trim)
        if free := [scene.trim + n for n in shown if origin + frames(n) < stop and origin + frames(n + 1) > first]:
            picture[:, :, free[0] : free[-1] + 1] = 1
            for given, mask in scene.pictures:
                picture[:, :, given] *= mask
            heard = None if free[-1] + 1 == scene.latents else edit.video.sound_frames(free[-1] + 1, edit.fps)
            for each in sound:
                each.movedim(edit.axis, 0)[edit.video.sound_frames(free[0], edit.fps) : heard] = 1
    return latent | {"noise_mask": comfy_compat.nested(masks), REDO: True}
