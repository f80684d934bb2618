"""Decodes a sampler's sound with ComfyUI's audio VAE. That is small and quick, so it runs in ComfyUI's own process."""

import bisect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from sparsp_core.blocks.streams import WithSound
from sparsp_core.errors import InputError
from sparsp_core.models.long_video import LongVideo
from sparsp_core.video.sound import Soundtrack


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
    streams: WithSound,
    rows: Tensor,
    fps: float,
    trimmed: int,
    on_nan: Callable[[float], None],
) -> Soundtrack:
    """Returns the soundtrack of `rows`, the video being made, without its first `trimmed` latents."""
    assert video.sound

    def decode(frames: range) -> Tensor:
        first = bisect.bisect(streams.borders, frames.start) - 1
        latents = range(first, bisect.bisect_left(streams.borders, frames.stop))
        sound = streams.parts(rows[:, :, latents.start : latents.stop], latents)[1]
        own = sound.narrow(streams.axis, frames.start - streams.borders[first], len(frames))
        return vae.decode(own.contiguous()).movedim(-1, 1).expand(-1, 2, -1)

    sound, skipped = video.sound, (video.frames(trimmed + 1) - 1) / fps
    return Soundtrack(decode, sound.per_second, _rate(vae), fps, skipped, normalised=sound.normalised, on_nan=on_nan)
