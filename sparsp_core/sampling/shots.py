"""A sampler's inputs become one job for each shot, or for each scene of a film that it works on again."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsp_core import limits
from sparsp_core.blocks.streams import last_along
from sparsp_core.blocks.timeline import FPS_KEY, Conditioning
from sparsp_core.engine.model import Model
from sparsp_core.errors import InputError
from sparsp_core.models.long_video import LongVideo
from sparsp_core.sampling import conditioning, edit_list, shot_prompts
from sparsp_core.sampling.edit_list import EditList
from sparsp_core.sampling.job import VideoJob
from sparsp_core.sampling.latents import Latent, latent_of, streams_of
from sparsp_core.sampling.pooled import wrappers
from sparsp_core.sampling.request import SamplerSettings, VideoRequest, long_video, make_request
from sparsp_core.sampling.scenes import SceneJobs
from sparsp_core.sampling.shot_prompts import Inputs, with_prompts
from sparsp_core.ui.output import OutputSettings

_CHAIN_SHARE = 0.2  # of a window, that a shot goes on from


@dataclass(frozen=True, kw_only=True)
class ShotSettings:
    """SparSP Shot's inputs."""

    positive: Conditioning
    latent: Latent
    join: str
    seed: int
    negative: Conditioning | None = None
    model: Any = None
    low_noise_model: Any = None


def appended(previous: Sequence[ShotSettings] | None, shot: ShotSettings) -> tuple[ShotSettings, ...]:
    if shot.join not in ("cut", "continue"):
        raise InputError(f"join is {shot.join!r}. Choose cut or continue.")
    limits.at_most("The number of shots", len(previous or ()) + 2, limits.SHOTS, "Make the film in parts.")
    return *(previous or ()), shot


@contextlib.contextmanager
def _named(first: int, last: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Shot {first}: {error}" if first == last else f"Shots {first} to {last}: {error}") from error


def _video(inputs: Inputs) -> LongVideo:
    attention = wrappers.chosen(inputs["model"], inputs.get("pool"), inputs.get("attention")).attention
    return long_video(inputs["model_for"](inputs["model"], attention, "model"))


def _inputs_of(shot: ShotSettings, first: Inputs, video: LongVideo) -> Inputs:
    inputs = with_prompts(first, lambda p: shot_prompts.with_pictures_of(shot.positive, p, first["positive"], video))
    own = {name: getattr(shot, name) for name in ("negative", "model", "low_noise_model") if getattr(shot, name)}
    own |= {"sampling": replace(first["sampling"], seed=shot.seed), "output": replace(first["output"], trim_latents=0)}
    return inputs | own | {"latent_image": edit_list.unmarked(shot.latent), "continue_from": None}


def _resized(request: VideoRequest, latents: int, sound: int) -> Latent:
    """Returns a request's latent with its start cut or padded, to so many latents and frames of sound."""
    sizes = [(2, latents + request.appended), (request.video.sound.axis if request.video.sound else 2, sound)]

    def resized(streams: Sequence[Tensor]) -> list[Tensor]:
        return [last_along(each.cpu(), *size) for each, size in zip(streams, sizes, strict=False)]

    masks = resized(conditioning.noise_masks(request)) if "noise_mask" in request.latent else None
    return request.latent | latent_of(resized(request.parts), masks)


def _heard(request: VideoRequest, latents: int) -> int:
    return request.video.sound_frames(latents, request.sound.fps) if request.sound else 0


def _continuing(inputs: Inputs, own: VideoJob, scene: Sequence[VideoJob]) -> VideoJob:
    """Returns the job of a shot that goes on from a scene's end. Its first frame is the scene's last."""
    request, video, asked = own.asked, own.asked.video, own.asked.blocks
    step, overlap = video.round_latents, video.least_latents
    if own.references or own.length <= overlap:
        cause = "its latent begins with a reference picture" if own.references else "it is a single picture"
        raise InputError(f"join is continue, but {cause}. Set it to cut.")
    usual = video.chain_latents if video.chain_latents > 0 else round(_CHAIN_SHARE * video.trained_latents)
    context = asked.context_latents if asked.context_latents > 0 else 1 if asked.anchor == "on" else usual
    context = min(context, scene[-1].length, asked.block_latents if asked.block_latents > 0 else context)
    context = overlap + step * max(0, (context - overlap) // step)
    given = context + (asked.anchor == "on")
    length, before = given + own.length - overlap, sum(job.length - job.continued for job in scene)
    # The sound's length follows from the whole scene's, so that its rounding does not add up.
    heard_so_far = sum(job.sound_frames - _heard(job.asked, job.continued) for job in scene)
    sound = _heard(request, given) + _heard(request, before + length - given) - heard_so_far
    place = {"own": own.length, "length": length, "shift": given - overlap}
    place["frames"] = video.frames(given) - video.frames(overlap)
    inputs = with_prompts(inputs, lambda prompt: shot_prompts.placed(prompt, video, own.fps, **place))
    sizes = [(2, given), (video.sound.axis if video.sound else 2, _heard(request, given))]
    blank = [torch.zeros_like(last_along(part, *size)) for part, size in zip(request.parts, sizes, strict=False)]
    blocks = replace(asked, context_mode="chain", context_latents=context, lookahead_latents=-1)
    changes: Inputs = {
        "latent_image": _resized(request, length, sound),
        "continue_from": latent_of(blank),
        "blocks": blocks,
    }
    return VideoJob(make_request(**inputs | changes, continues=True))


def _check_alike(job: VideoJob, first: VideoJob) -> None:
    def facts(of: VideoJob) -> dict[str, str]:
        batch, _, _, height, width = of.request.samples.shape
        cell, form = of.request.video.pixels_per_cell, of.request.models[0].patcher.get_model_object("latent_format")
        found = {"kind of latent": type(form).__name__, "size": f"{width * cell}x{height * cell}"}
        found |= {"frame rate": f"{of.fps:g}", "batch size": str(batch)}
        return found | {"sound": "there" if of.request.sound else "missing"}

    for name, wanted in facts(first).items():
        if (own := facts(job)[name]) != wanted:
            raise InputError(f"Its {name} is {own}, but the first shot's is {wanted}. Make all shots alike in that.")


def _over_film(latent: Latent, first: Inputs, shots: Sequence[ShotSettings]) -> list[VideoJob]:
    """Returns a job for each scene of latent_image."""
    edit, first = EditList(latent, "latent_image"), first | {"redo": edit_list.REDO in latent}
    if shots and len(shots) + 1 != edit_list.shots_in(latent):
        raise InputError(
            f"latent_image is a film of {edit_list.shots_in(latent)} shots, but this sampler has {len(shots) + 1}. "
            "Connect the shots that it was made from, or none."
        )
    video, stored = _video(first), latent.get(edit_list.GUIDES)
    each = [first, *(_inputs_of(shot, first, video) for shot in shots)]
    guides = [stored, *(conditioning.appended_guides(s.positive, s.latent) for s in shots)]
    given = streams_of(latent["noise_mask"]) if "noise_mask" in latent else []
    whole = [conditioning.mask_for(*pair) for pair in itertools.zip_longest(edit.streams, given[: len(edit.streams)])]
    make, found, own = SceneJobs(video, first["output"].fps or edit.fps, stored), [], slice(0, 0)
    for scene, streams, masks in zip(edit.scenes, edit.split(edit.streams), edit.split(whole), strict=True):
        own = slice(own.stop, own.stop + len(scene.shots))
        inputs = each[own] or [first]
        with _named(own.start + 1, own.stop) if shots else contextlib.nullcontext():
            if any(mask.any() for mask in masks):
                found.append(make.sampled(scene, inputs, guides[own], streams, masks))
            else:
                found.append(make.kept(scene, inputs[0], streams))
    return found


def _extending(film: Latent, inputs: Inputs) -> list[VideoJob]:
    """Returns the jobs for a continue_from that is a film: its scenes as they are, and the last one made longer."""
    edit = EditList(film, "continue_from")
    *scenes, (last, end) = zip(edit.scenes, edit.split(edit.streams), strict=True)
    request = make_request(**{name: value for name, value in inputs.items() if name != "continue_from"})
    whole, video = request.samples.shape[2] - request.appended, request.video
    frames = video.frames(whole) - edit.first_frames[-2]
    lengths = range(last.latents, whole + last.trim + 1, video.round_latents)
    length = max((n for n in lengths if video.frames(n - last.trim) <= frames), default=0)
    if length <= last.latents:
        raise InputError(
            f"continue_from has {edit.first_frames[-1]} frames and latent_image {video.frames(whole)}. "
            "Make latent_image longer: it is the length of the whole video."
        )
    place = {"own": whole, "length": length, "shift": length - whole, "frames": -edit.first_frames[-2]}
    own = with_prompts(inputs, lambda prompt: shot_prompts.placed(prompt, video, edit.fps, **place))
    own |= {"latent_image": _resized(request, length, _heard(request, length)) | {FPS_KEY: edit.fps}}
    own |= {"continue_from": latent_of(end), "output": replace(inputs["output"], trim_latents=last.trim)}
    make = SceneJobs(video, inputs["output"].fps or edit.fps)
    kept = [make.kept(scene, inputs, streams) for scene, streams in scenes]
    return [*kept, VideoJob(make_request(**own, scene=last))]


def jobs(
    sampling: SamplerSettings, output: OutputSettings, shots: Sequence[ShotSettings] | None = None, **inputs: Any
) -> list[VideoJob]:
    """Checks a sampler node's inputs, which the keywords are named after, and returns its jobs in the film's order."""
    latent, film = inputs["latent_image"], inputs.get("continue_from")
    first: Inputs = inputs | {"sampling": sampling, "output": output, "latent_image": edit_list.unmarked(latent)}
    first["model_for"] = functools.cache(Model)
    if edit_list.REDO in latent or edit_list.shots_in(latent) > 1:
        if film:
            raise InputError("latent_image is a finished video, so continue_from has no effect. Disconnect one.")
        return _over_film(latent, first, shots or ())
    found = _extending(film, first) if film and edit_list.shots_in(film) > 1 else [VideoJob(make_request(**first))]
    for number, shot in enumerate(shots or (), 2):
        with _named(number, number):
            own = _inputs_of(shot, first, found[0].request.video)
            _check_alike(job := VideoJob(make_request(**own)), found[0])
            scene = found[max(index for index, each in enumerate(found) if not each.continued) :]
            found.append(_continuing(own, job, scene) if shot.join == "continue" else job)
            size = sum(4 * each.request.samples.numel() for each in found)
            limits.at_most("The film's size in bytes", size, limits.LATENT_BYTES, "Make it in parts.")
    return found
