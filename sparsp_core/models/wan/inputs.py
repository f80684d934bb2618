"""Wan's conditioning and empty latent for a video of any length, made from short clips."""

import math
from typing import Any

import comfy.latent_formats
import comfy.utils
import node_helpers
import torch
from torch import Tensor

from sparsp_core import limits
from sparsp_core.blocks.timeline import FPS_KEY, Conditioning
from sparsp_core.errors import InputError
from sparsp_core.models.wan import vae as wan_vae

KEYFRAMED = "sparsp_keyframed"  # in conditioning that only an image-to-video model can follow
_ENCODED_LATENTS = 21  # by then the encoder has forgotten the picture, and grey gives the same latent each time


def _resized(images: Tensor, width: int, height: int) -> Tensor:
    return comfy.utils.common_upscale(images[..., :3].movedim(-1, 1), width, height, "bilinear", "center").movedim(
        1, -1
    )


def _encode(vae: Any, latents: int, size: tuple[int, int], start: Tensor | None, end: Tensor | None) -> Tensor:
    clip = torch.full((4 * latents - 3, size[1], size[0], 3), 0.5)
    if start is not None:
        clip[: len(start)] = start
    if end is not None:
        clip[-len(end) :] = end
    return vae.encode(clip).cpu()


def _pictures(
    vae: Any, latents: int, size: tuple[int, int], start: Tensor | None, end: Tensor | None
) -> dict[str, Tensor]:
    """Encodes the start and end images as Wan's stock nodes do, but repeats a long clip's grey middle unencoded."""
    head, tail = (
        0 if frames is None else math.ceil((len(frames) + extra) / 4) for frames, extra in ((start, 3), (end, 0))
    )
    short = min(latents, _ENCODED_LATENTS + max(0, head - 1) + max(0, tail - 1))
    encoded = _encode(vae, short, size, start, end)
    grey = short - tail - 1
    pictures = (
        encoded[:, :, [*range(grey), *[grey] * (latents - short), *range(grey, short)]] if short < latents else encoded
    )
    unknown = torch.ones(4 * latents)
    if start is not None:
        unknown[: len(start) + 3 if end is not None else 4 * ((len(start) - 1) // 4 + 1)] = 0
    if end is not None:
        unknown[-len(end) :] = 0
    mask = unknown.view(latents, 4).T[None, :, :, None, None].expand(-1, -1, -1, *pictures.shape[3:])
    return {"concat_latent_image": pictures, "concat_mask": mask}


def _cell(vae: Any) -> int:
    if not wan_vae.carries_cache(vae.first_stage_model):
        raise InputError("vae is not a Wan VAE. Load the one that belongs to the model.")
    return 16 if vae.latent_channels == 48 else 8


def _with_picture(values: dict[str, Any], vae: Any, latents: int, image: Tensor, frame: int) -> dict[str, Any]:
    """Returns a prompt's pictures with one more, as if the grey clip had been encoded with it at this frame."""
    size, at = (image.shape[2], image.shape[1]), math.ceil(frame / 4)
    found = values if "concat_mask" in values else _pictures(vae, latents, size, None, None)
    pictures, unknown = found["concat_latent_image"].cpu().clone(), found["concat_mask"].cpu()
    if pictures.shape[1:] != (16, latents, size[1] // 8, size[0] // 8) or unknown.shape[2] != latents:
        raise InputError("positive has pictures for another latent. Connect both from the same Wan node.")
    unknown = unknown.expand(-1, 4, -1, -1, -1).clone()
    first = max(0, at - _ENCODED_LATENTS // 2)
    later = (n for n in range(at + 1, latents) if not unknown[:, :, n].all())
    stop = min(next(later, latents), at + _ENCODED_LATENTS // 2)
    clip = torch.full((4 * (stop - first) - 3, size[1], size[0], 3), 0.5)
    clip[frame - 4 * first] = image[0]
    pictures[:, :, at:stop] = vae.encode(clip).cpu()[:, :, at - first :]
    unknown[:, :, at] = float(at > 0)
    unknown[:, (frame + 3) % 4, at] = 0
    return {"concat_latent_image": pictures, "concat_mask": unknown, KEYFRAMED: True}


def keyframe(
    positive: Conditioning, negative: Conditioning, latent: dict[str, Any], vae: Any, image: Tensor, seconds: float
) -> tuple[Conditioning, Conditioning, dict[str, Any]]:
    """Ties a picture to a moment: in the conditioning, or for the 5B model in the latent and its mask."""
    cell, samples = _cell(vae), latent["samples"]
    if samples.ndim != 5 or samples.shape[1] != vae.latent_channels:
        raise InputError("latent is not a Wan video's latent for this vae. Connect that of a Wan node.")
    fps, last = latent.get(FPS_KEY, 24 if cell == 16 else 16), 4 * (samples.shape[2] - 1)
    if not 0 <= seconds * fps <= last + 1:
        raise InputError(f"seconds is {seconds:g}, but the video lasts from 0 to {last / fps:.2f} s at {fps:g} fps.")
    frame, image = (
        min(last, round(seconds * fps)),
        _resized(image[:1], cell * samples.shape[4], cell * samples.shape[3]),
    )
    if cell == 8:
        values = _with_picture(positive[0][1], vae, samples.shape[2], image, frame)
        set_values = node_helpers.conditioning_set_values
        return set_values(positive, values), set_values(negative, values), latent
    at, shape = math.ceil(frame / 4), (len(samples), 1, *samples.shape[2:])
    mask = comfy.utils.reshape_mask(latent.get("noise_mask", torch.ones(shape)), shape).clone()
    blank = comfy.latent_formats.Wan22().process_out(torch.zeros(samples.shape))
    samples = samples.clone() if samples.any() else blank
    samples[:, :, at], mask[:, :, at] = vae.encode(image.expand(9 if at else 1, -1, -1, -1))[:, :, -1].to(samples), 0
    return positive, negative, latent | {"samples": samples, "noise_mask": mask}


def long_video_inputs(
    positive: Conditioning,
    negative: Conditioning,
    vae: Any,
    width: int,
    height: int,
    seconds: float,
    fps: float,
    batch_size: int,
    start_image: Tensor | None = None,
    end_image: Tensor | None = None,
    clip_vision_output: Any = None,
) -> tuple[Conditioning, Conditioning, dict[str, Any]]:
    cell = _cell(vae)
    if min(width, height) < cell or not seconds > 0 or not fps > 0:
        raise InputError(f"width and height must be {cell} or more, and seconds and fps above 0.")
    limits.at_most("The length in latents", seconds * fps / 4, limits.LATENTS, "Lower seconds.")
    latents = math.ceil((max(1, round(seconds * fps)) - 1) / 4) + 1
    shape = (batch_size, vae.latent_channels, latents, height // cell, width // cell)
    limits.check_latent(shape, cell)
    size, frames = (shape[4] * cell, shape[3] * cell), 4 * latents - 3
    start = None if start_image is None else _resized(start_image[:frames], *size)
    end = None if end_image is None else _resized(end_image[-frames:], *size)
    latent: dict[str, Any] = {"samples": torch.zeros(shape), FPS_KEY: fps}
    values = {} if clip_vision_output is None else {"clip_vision_output": clip_vision_output}
    if cell == 16 and end is not None:
        raise InputError("end_image is connected, but the 5B model takes only a start image. Disconnect it.")
    if cell == 16 and start is not None:
        known = vae.encode(start).cpu()
        latent["samples"][:] = comfy.latent_formats.Wan22().process_out(torch.zeros(1, shape[1], 1, 1, 1))
        latent["samples"][:, :, : known.shape[2]] = known
        latent["noise_mask"] = torch.ones(batch_size, 1, *shape[2:])
        latent["noise_mask"][:, :, : known.shape[2]] = 0
    elif start is not None or end is not None:
        values |= _pictures(vae, latents, size, start, end)
    return (
        node_helpers.conditioning_set_values(positive, values),
        node_helpers.conditioning_set_values(negative, values),
        latent,
    )
