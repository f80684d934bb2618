"""What SparSP Export was asked, checked before any work starts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sparsp_core import comfy_compat, limits
from sparsp_core.blocks.timeline import FPS_KEY
from sparsp_core.engine.decoding import sound
from sparsp_core.errors import InputError
from sparsp_core.models.registry import ADAPTERS
from sparsp_core.models.wan.vae import carries_cache
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.sampling.checks import check_vae
from sparsp_core.sampling.edit_list import EditList
from sparsp_core.storage.fingerprint import fingerprint
from sparsp_core.ui.output import Output, OutputSettings
from sparsp_core.video.formats import FORMATS, Encoding

_MOST_MULTIPLIER = 16  # as the stock node's


@dataclass(frozen=True, kw_only=True)
class ExportRequest:
    edit: EditList
    vae: Any
    audio_vae: Any
    upscale_model: Any
    interp_model: Any
    multiplier: int
    encoding: Encoding
    output: Output
    pool: PoolSettings | None
    notes: tuple[str, ...]

    @property
    def frames(self) -> int:
        return self.multiplier * self.edit.first_frames[-1]

    def identity(self, check: Any) -> str:
        """A digest of all that decides the segments."""
        networks = (
            self.vae.first_stage_model,
            *(each and each.model for each in (self.upscale_model, self.interp_model)),
        )
        weights = [network and network.state_dict() for network in networks]
        decisive = (self.edit.streams[0], self.edit.scenes, self.vae.vae_dtype, weights, self.multiplier, self.encoding)
        return fingerprint(decisive, check=check)


def _check_vaes(edit: EditList, vae: Any, audio_vae: Any) -> None:
    shape = edit.split(edit.streams)[0][0].shape
    check_vae(vae, shape[1])
    if comfy_compat.decoded_as(vae, shape)[0] != edit.video.frames(shape[2]):
        raise InputError(f"vae is not a video VAE for these {shape[1]} latent channels. Load the model's own.")
    if audio_vae is not None and len(edit.streams) > 1:
        sound.check(audio_vae, edit.video)


def make_request(
    metadata: Mapping[str, Any],
    *,
    samples: dict[str, Any],
    vae: Any,
    format: str,
    scale: float,
    frame_multiplier: int,
    crf: int,
    filename_prefix: str,
    audio_vae: Any = None,
    upscale_model: Any = None,
    interp_model: Any = None,
    pool: PoolSettings | None = None,
) -> ExportRequest:
    """Checks the node's inputs, which the keywords are named after."""
    if vae.latent_channels == 16 and not carries_cache(vae.first_stage_model):  # only the VAE tells it from Wan
        hunyuan = ADAPTERS["HunyuanVideo"].long_video("HunyuanVideo")
        samples = {FPS_KEY: hunyuan and hunyuan.fps} | samples
    _check_vaes(edit := EditList(samples), vae, audio_vae)
    if format not in FORMATS:
        raise InputError(f"format is {format!r}. Choose one of: {', '.join(FORMATS)}.")
    if not 0 <= scale < math.inf:
        raise InputError(f"scale is {scale}. Set it above 0, or to 0 for the upscale model's own.")
    if not 1 <= frame_multiplier <= _MOST_MULTIPLIER:
        raise InputError(f"frame_multiplier is {frame_multiplier}. Set it between 1 and {_MOST_MULTIPLIER}.")
    if frame_multiplier > 1 and interp_model is None:
        raise InputError(
            f"frame_multiplier is {frame_multiplier}, but no interp_model is connected. Connect one, or use 1."
        )
    scale = scale or getattr(upscale_model, "scale", 1)
    height, width = (max(1, round(scale * edit.video.pixels_per_cell * cells)) for cells in edit.streams[0].shape[3:])
    limits.at_most("The longer side in pixels", max(width, height), limits.SIDE_PIXELS, "Lower scale.")
    output = Output(OutputSettings(filename_prefix=filename_prefix, crf=crf, metadata=metadata), width, height)
    output.check_writable()
    (encoding := Encoding(FORMATS[format], width, height, edit.fps * frame_multiplier, crf)).check()
    has_sound = len(edit.streams) > 1
    notes = {
        "The video is silent, because no audio_vae is connected.": has_sound and audio_vae is None,
        "The video is silent, because samples has no sound.": audio_vae is not None and not has_sound,
        "interp_model has no effect, because frame_multiplier is 1.": interp_model is not None
        and frame_multiplier == 1,
    }
    return ExportRequest(
        edit=edit,
        vae=vae,
        audio_vae=audio_vae if has_sound else None,
        upscale_model=upscale_model,
        interp_model=interp_model if frame_multiplier > 1 else None,
        multiplier=frame_multiplier,
        encoding=encoding,
        output=output,
        pool=pool,
        notes=tuple(note for note, holds in notes.items() if holds),
    )
