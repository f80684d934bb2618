"""How a request's video is cut: its blocks and windows, its guides, and the borders of its sound."""

import dataclasses
from typing import Any

from sparsp_core.blocks import streams
from sparsp_core.errors import InputError
from sparsp_core.planner.blocks import Blocks, BlockSettings
from sparsp_core.planner.windows import Plan
from sparsp_core.sampling import conditioning
from sparsp_core.sampling.guides import AppendedGuides
from sparsp_core.sampling.request import VideoRequest


def _in_rhythm(settings: Blocks, request: VideoRequest) -> Blocks:
    """Rounds the settings so that each window has a length that the model knows: whole rounds of its rhythm, plus 2."""
    step, given = len(request.video.rhythm), request.beginning
    for socket, latents in (("latent_image", request.samples), ("continue_from", given)):
        if latents is not None and latents.shape[2] % step != 2:
            raise InputError(f"{socket} has {latents.shape[2]} latents. This model needs a multiple of {step}, plus 2.")
    context = step * max(0, round((settings.context_latents - 2) / step)) + 2
    block = step * max(round(settings.block_latents / step), -(-context // step))
    return dataclasses.replace(settings, block_latents=block, context_latents=context)


def blocks(request: VideoRequest, asked: BlockSettings, references: int, trimmed: bool) -> Blocks:
    """Resolves the block settings. A reference picture adds nothing to the length, and is shown to every window."""
    video, latents = request.video, request.samples.shape[2]
    automatic = asked.block_latents < 0 and asked.context_latents < 0
    fits = automatic and latents - references - request.appended <= video.trained_latents
    if video.rhythm:
        if asked.anchor == "on":
            raise InputError("anchor is on, but this model's windows cannot take one. Set it to auto.")
        asked = dataclasses.replace(asked, anchor="off", lead_in=False)
    if continues := request.sound is not None and request.beginning is not None:
        fits = False
        asked = dataclasses.replace(asked, lead_in=not video.rhythm)  # see `streams_for`
    if references and not fits and asked.anchor == "auto":
        asked = dataclasses.replace(asked, anchor="on")
    if asked.context_mode == "auto" and video.mode != "blend" and asked.lookahead_latents <= 0:
        asked = dataclasses.replace(asked, context_mode=video.mode)
    if asked.context_mode == "chain" and not fits and asked.context_latents < 0 < video.chain_latents:
        most = asked.block_latents if asked.block_latents > 0 else video.chain_latents
        asked = dataclasses.replace(asked, context_latents=min(most, video.chain_latents))
    settings = asked.resolve(
        latents=max(latents, video.trained_latents + 1) if continues else latents,  # so that it has a context
        trained=max(video.trained_latents, latents) if fits else video.window_latents or video.trained_latents,
        from_image=conditioning.starts_from_image(request) or trimmed,
        can_cache=video.can_cache,
    )
    whole = request.beginning is None and latents <= settings.block_latents + settings.context_latents
    return _in_rhythm(settings, request) if video.rhythm and not whole else settings


def notes(request: VideoRequest, asked: BlockSettings, plan: Plan, references: int, lookahead: int) -> list[str]:
    """Returns a note for each setting that is changed, idle, or makes windows too long. `lookahead` is the one used."""
    used, video, found = plan.settings, request.video, []
    for name in ("block_latents", "context_latents"):
        if 0 <= (given := getattr(asked, name)) != getattr(used, name):
            step = len(video.rhythm)
            found.append(
                f"{name} is {given}, but {getattr(used, name)} is used. This model needs a context of a multiple of "
                f"{step} plus 2, and a block of a multiple of {step} that is no shorter."
            )
    if used.lead_in and not asked.lead_in:
        found.append("lead_in is off, but is used: with continue_from, it keeps the sound in step with the picture.")
    chosen = {"context_mode": asked.context_mode != "auto", "context_latents": asked.context_latents > 0}
    if plan.whole and (idle := [name for name, given in (chosen | {"anchor": asked.anchor == "on"}).items() if given]):
        found.append(f"The video is made in one piece, so these have no effect: {', '.join(idle)}.")
    if asked.lookahead_latents > 0 and not lookahead:
        cause = "the video has one window" if len(plan.windows) == 1 else "no model is called twice for a window"
        found.append(f"lookahead_latents is {asked.lookahead_latents}, but has no effect, because {cause}.")
    longest = max(len(window.latents) + min(lookahead, plan.lookahead(n)) for n, window in enumerate(plan.windows))
    longest -= references + request.appended if len(plan.windows) == 1 else 0
    if longest > video.trained_latents:
        found.append(
            f"Windows have up to {longest} latents (block_latents {used.block_latents}, context_latents "
            f"{used.context_latents}), but the model was trained on {video.trained_latents}, so the picture may "
            "suffer. A block is never shorter than its context or its lookahead. Lower them, or set them to -1."
        )
    return found


def without_guides(request: VideoRequest) -> tuple[VideoRequest, AppendedGuides]:
    length = request.samples.shape[2] - request.appended
    if "noise_mask" not in request.latent:
        raise InputError("positive has guides, but latent_image has none. Connect the guide node's own latent.")
    (samples, own), (mask, own_mask) = (
        each.tensor_split([length], 2) for each in (request.samples, conditioning.noise_mask(request))
    )
    if request.beginning is not None and request.beginning.shape[2] >= length:
        raise InputError("continue_from is as long as the video. Make latent_image longer.")
    guides = AppendedGuides(request.positive, own, own_mask, length, request.video)
    positive, negative, *further = (
        [[text, guides.without(values)] for text, values in prompt] for prompt in request.prompts
    )
    latent = request.latent | {"samples": samples, "noise_mask": mask}
    prompts: dict[str, Any] = {"positive": positive, "negative": negative, "further_prompts": tuple(further)}
    return dataclasses.replace(request, latent=latent, **prompts), guides


def streams_for(request: VideoRequest, plan: Plan) -> streams.Streams:
    """Returns the video's streams, in which each latent has the sound of its own frames.

    That cannot be where a window keeps its first latent, which the model takes for one frame though it has eight. So
    `blend` with no lead-in cuts the sound as ComfyUI's context windows do.
    """
    sound, video, settings, latents = request.sound, request.video, plan.settings, request.samples.shape[2]
    if not sound or not video.sound:
        return streams.Streams()
    frames = sound.samples.shape[video.sound.axis]
    if settings.context_mode == "blend" and not (settings.lead_in or settings.anchor or video.rhythm or plan.whole):
        borders = streams.even_borders(latents, frames)
    else:
        starts = [video.frames(latent) / sound.fps for latent in range(latents)]
        borders = streams.timed_borders(starts, video.sound.per_second, frames)
    if not plan.whole and settings.block_latents * video.frames_per_latent * video.sound.per_second < sound.fps:
        raise InputError(
            f"block_latents is {settings.block_latents}, which at {sound.fps:g} frames a second is shorter than one "
            "frame of sound. Raise it."
        )
    borders = streams.with_sound_in_each(plan.blocks[plan.given :], borders)
    return streams.WithSound(request.samples.shape, sound.samples.shape, video.sound.axis, borders)
