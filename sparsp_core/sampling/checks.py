"""What a video job refuses before any work starts, and what it only notes for the report."""

import logging
from typing import TYPE_CHECKING, Any

from sparsp_core import limits
from sparsp_core.engine.decoding import sound
from sparsp_core.errors import InputError
from sparsp_core.models.wan.vae import carries_cache, colour_channels
from sparsp_core.patches import rules
from sparsp_core.sampling import conditioning, cutting
from sparsp_core.sampling.pooled import wrappers
from sparsp_core.sampling.request import VideoRequest, long_video, sigma_notes

if TYPE_CHECKING:
    from sparsp_core.sampling.job import VideoJob


def _check_vaes(request: VideoRequest, fps: float) -> None:
    if request.audio_vae is not None:
        sound.check(request.audio_vae, long_video(request.models[0]))
        if request.sound and abs(fps - request.sound.fps) > 1e-3:
            raise InputError(
                f"fps is {fps:g}, but the sound is made for {request.sound.fps:g}, and would drift. Set fps to 0."
            )
    if request.vae is not None:
        check_vae(request.vae, request.samples.shape[1])


def check_vae(vae: Any, channels: int) -> None:
    if (vae.latent_channels, vae.latent_dim) != (channels, 3):
        raise InputError(f"vae is not a video VAE for this model's {channels} latent channels. Load its own.")
    network = vae.first_stage_model
    if carries_cache(network) and (colours := colour_channels(network)) != 3:
        raise InputError(
            f"vae decodes to {colours} channels, but the video holds only red, green and blue. Load the model's "
            "usual VAE, or disconnect vae and decode the LATENT with the node that is meant for this one."
        )


def check(job: "VideoJob", trim_latents: int) -> None:
    """Raise InputError for the first input that does not fit the job's windows."""
    request, plan, what = job.request, job.plan, "The number of tokens in a window"
    limits.at_most(what, job.grid.tokens, limits.WINDOW_TOKENS, "Use smaller blocks.")
    cached = any(map(plan.lookahead, range(len(plan.windows))))
    for model in request.models:
        rules.check_for_queue(model.patcher, model.socket, cached)
        if model.controlnets.uncuttable and not plan.whole:
            raise InputError(
                f"{model.socket} has {model.controlnets.uncuttable[0]}, whose video cannot be cut into windows. "
                "Bypass that node, or make the clip one block."
            )
    conditioning.check(request, plan)
    most = job.grid.tokens + max(extra.divided for extra in job.extra_tokens)
    limits.at_most(what, most, limits.WINDOW_TOKENS, "Use fewer or smaller references, or smaller blocks.")
    if not 0 <= trim_latents < job.length:
        raise InputError(f"trim_latents is {trim_latents}, but there are {job.length} latents. Set it lower.")
    if trim_latents % (step := request.video.round_latents):
        raise InputError(f"trim_latents is {trim_latents}. For this model, use a multiple of {step}.")
    _check_vaes(request, job.fps)
    if not request.ends_clean and plan.settings.context_mode == "chain" and len(plan.windows) > 1:
        raise InputError("context_mode chain needs finished blocks, but the sigmas stop above zero. Use blend.")
    wrappers.check_layout(request.models[0], request.pool)


def notes(job: "VideoJob") -> list[str]:
    """Logs and returns a note for each setting that has no effect, or another than a user would expect."""
    request, plan = job.request, job.plan
    found = [note for expert in request.experts for note in sigma_notes(expert.sigmas)]
    found += [*request.notes, *cutting.notes(request, request.blocks, plan, job.references, job.lookahead)]
    if not request.output.crf and not job.no_video:
        found.append("crf is 0, but 1 is used, because browsers do not play lossless H.264.")
    if job.references > plan.settings.anchor and not plan.whole:
        found.append(
            "Later windows see only the first reference picture. Join the pictures into one."
            if plan.settings.anchor
            else "anchor is off, so later windows do not see the reference picture. Set it to auto."
        )
    if job.cuts_references:
        found.append(
            "A reference video or sound is longer than a window, so each window gets the part at its own time. "
            "To show every window the same reference, shorten it."
        )
    if request.audio_vae and not request.sound and not job.no_video:
        found.append("The video is silent, because latent_image has no sound. Add one with Concat AV Latent.")
    if request.sound and not request.audio_vae and not job.no_video:
        found.append("The video is silent, because no audio_vae is connected. The LATENT has the sound.")
    for note in found:
        logging.warning("SparSP: %s", note)
    return found
