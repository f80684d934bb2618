"""A sampler's LATENT inputs, checked and taken apart into picture and sound, and the forms that ComfyUI has them in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import comfy.sample
import comfy.utils
import torch
from torch import Tensor

from sparsp_core import comfy_compat, limits
from sparsp_core.blocks.streams import Streams
from sparsp_core.engine.model import Model
from sparsp_core.errors import InputError
from sparsp_core.models.long_video import LongVideo


def flat(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else comfy.utils.pack_latents(parts)[0]


def apart(packed: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    return [packed] if len(shapes) == 1 else comfy.utils.unpack_latents(packed, shapes)


@dataclass(frozen=True)
class StreamPacking:
    """Converts these `latents` between the queue's rows and ComfyUI's packed form, whose parts have these `shapes`."""

    streams: Streams
    latents: Sequence[int]
    shapes: Sequence[torch.Size]

    def rows(self, packed: Tensor) -> Tensor:
        return self.streams.rows(apart(packed, self.shapes), self.latents)

    def flat(self, rows: Tensor) -> Tensor:
        return flat(self.streams.parts(rows, self.latents))


Latent = dict[str, Any]
_SLACK_SECONDS = 0.5  # given sound is seldom cut to the very frame


@dataclass(frozen=True)
class Sound:
    """A job's sound latents. `mask` has one channel, and `fps` is the rate that the model takes the picture to have."""

    samples: Tensor
    mask: Tensor | None
    beginning: Tensor | None
    fps: float


def streams_of(value: Any) -> list[Any]:
    return list(value.unbind()) if getattr(value, "is_nested", False) else [value]


def latent_of(streams: Sequence[Tensor], masks: Sequence[Tensor] | None = None) -> Latent:
    return {"samples": comfy_compat.nested(streams)} | ({"noise_mask": comfy_compat.nested(masks)} if masks else {})


def video_for(latent: Latent, continue_from: Latent | None, video: LongVideo) -> LongVideo:
    """The model's `video`, without its sound if the model and latent_image can do without."""
    if not (video.sound and video.sound.optional) or len(streams_of(latent["samples"])) > 1:
        return video
    if continue_from and len(streams_of(continue_from["samples"])) > 1:
        raise InputError(
            "continue_from has sound, but latent_image has none. Add one with Concat AV Latent, or take the sound "
            "off with Separate AV Latent."
        )
    return replace(video, sound=None)


def _streams(socket: str, latent: Latent, model: Model, video: LongVideo) -> list[Any]:
    streams = streams_of(latent["samples"])
    if not video.sound and len(streams) > 1:
        raise InputError(f"{socket} has picture and sound, but a {model.name} makes no sound. Use its own latent.")
    if video.sound and len(streams) != 2:
        raise InputError(
            f"{socket} has no sound, but a {model.name} makes picture and sound together. Use its own empty latent, "
            "or join the two with Concat AV Latent."
        )
    return streams


def picture(latent: Latent, model: Model, video: LongVideo) -> Latent:
    """Checks latent_image, and returns it without its sound."""
    samples, *sound = _streams("latent_image", latent, model, video)
    if not isinstance(samples, Tensor) or samples.ndim not in (4, 5) or not samples.numel():
        raise InputError("latent_image is not a video latent. Connect an empty video latent, or an encoded video.")
    limits.check_latent(samples.shape if samples.ndim == 5 else samples[:, :, None].shape, video.pixels_per_cell)
    ratios = {key: latent[key] for key in ("downscale_ratio_spacial", "downscale_ratio_temporal") if key in latent}
    if not sound:
        samples = comfy.sample.fix_empty_latent_channels(model.patcher, samples, **ratios)
    form = model.patcher.get_model_object("latent_format")
    channels = video.sound.picture_channels if video.sound else form.latent_channels
    if samples.shape[1] != channels or samples.ndim != 5:
        raise InputError(
            f"latent_image has {samples.shape[1]} channels, but the model takes {channels}. Use its own VAE."
        )
    masks = {"noise_mask": streams_of(latent["noise_mask"])[0]} if "noise_mask" in latent else {}
    return {**{key: value for key, value in latent.items() if key not in ratios}, **masks, "samples": samples}


def beginning(continue_from: Latent | None, samples: Tensor, model: Model, video: LongVideo) -> Tensor | None:
    if continue_from is None:
        return None
    given = _streams("continue_from", continue_from, model, video)[0]
    if given.ndim != 5 or (given.shape[:2], given.shape[3:]) != (samples.shape[:2], samples.shape[3:]):
        raise InputError(
            f"continue_from has the shape {tuple(given.shape)} and latent_image {tuple(samples.shape)}. "
            "Give both the same batch size, width and height."
        )
    if given.shape[2] >= samples.shape[2]:
        raise InputError(
            f"continue_from has {given.shape[2]} latents and latent_image {samples.shape[2]}. "
            "Make latent_image longer: it is the length of the whole video."
        )
    return given


def _checked_sound(socket: str, latent: Latent, video: LongVideo, fps: float, guides: int) -> Tensor:
    assert video.sound
    pictures, samples = streams_of(latent["samples"])
    axis, wanted = video.sound.axis, (len(pictures), *video.sound.frame)
    if samples.ndim != 4 or (*samples.shape[:axis], *samples.shape[axis + 1 :]) != wanted:
        raise InputError(
            f"{socket}'s sound has the shape {tuple(samples.shape)}, which is another model's or another batch size's. "
            "Make it with this model's audio VAE, and with the picture's batch size."
        )
    frames = video.frames(pictures.shape[2] - guides)
    seen, heard = frames / fps, samples.shape[axis] / video.sound.per_second
    if abs(seen - heard) > _SLACK_SECONDS or not samples.numel():
        raise InputError(
            f"{socket} has {seen:.2f} s of picture ({frames} frames at {fps:g} a second) but {heard:.2f} s of sound. "
            "Give both the same number of frames, and the frame rate that the conditioning has."
        )
    return samples


def sound(latent: Latent, continue_from: Latent | None, video: LongVideo, fps: float, guides: int) -> Sound | None:
    """Checks and returns the sound of latent_image, if any. The last `guides` latents of the picture take no time."""
    if not video.sound:
        return None
    if not 1 <= fps <= 240:
        raise InputError(f"positive has a frame_rate of {fps:g}. Set it between 1 and 240.")
    samples, mask = _checked_sound("latent_image", latent, video, fps, guides), None
    if len(masks := streams_of(latent.get("noise_mask"))) > 1:
        mask = comfy.utils.reshape_mask(masks[1], (len(samples), 1, *samples.shape[2:])).float()
    given = _checked_sound("continue_from", continue_from, video, fps, 0) if continue_from else None
    return Sound(samples, mask, given, fps)
