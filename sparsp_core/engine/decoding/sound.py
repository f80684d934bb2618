"""Decodes a sampler's sound with ComfyUI's audio VAE. That is small and quick, so it runs in ComfyUI's own process."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from sparsp_core.errors import InputError
from sparsp_core.models.long_video import LongVideo
from sparsp_core.video.sound import SceneSound, Soundtrack


def _rate(vae: Any) -> int:
    return int(getattr(vae.first_stage_model, "output_sample_rate", 0))


def check(vae: Any, video: LongVideo) -> None:
    if not video.sound:
        raise InputError("audio_vae is connected, but this model makes no sound. Disconnect it.")
    if vae.latent_dim != 2 or vae.latent_channels != video.sound.frame[0] or not _rate(vae):
        raise InputError("audio_vae is not this model's audio VAE. Load its own, and connect the video VAE to vae.")


def soundtrack(
    vae: Any,
    video: LongVideo,
    scenes: Sequence[tuple[Tensor, int, int]],
    fps: float,
    on_nan: Callable[[float], None],
) -> Soundtrack:
    """Each scene is its sound's latents, which may be filled later, its first frame, and its trimmed latents."""
    sound = video.sound
    assert sound

    def decode(latents: Tensor, frames: range) -> Tensor:
        own = latents.narrow(sound.axis, frames.start, len(frames))
        return vae.decode(own.contiguous()).movedim(-1, 1).expand(-1, 2, -1)

    parts = [
        SceneSound(functools.partial(decode, own), own.shape[sound.axis], first, video.last_frame(trimmed) / fps)
        for own, first, trimmed in scenes
    ]
    return Soundtrack(parts, sound.per_second, _rate(vae), fps, normalised=sound.normalised, on_nan=on_nan)
