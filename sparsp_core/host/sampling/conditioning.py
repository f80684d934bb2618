"""Cuts a video's conditioning and noise mask to its windows."""

from collections.abc import Sequence
from typing import Any

import comfy.utils
import torch
from torch import Tensor

from sparsp_core.denoise import timeline
from sparsp_core.denoise.timeline import Conditioning
from sparsp_core.errors import InputError
from sparsp_core.host.model import patches
from sparsp_core.host.sampling.recipe import Recipe
from sparsp_core.plan.windows import Plan, Window

_PICTURES, _UNKNOWN = "concat_latent_image", "concat_mask"


def starts_from_image(recipe: Recipe) -> bool:
    masks = [values[_UNKNOWN] for _, values in recipe.positive if _UNKNOWN in values]
    if "noise_mask" in recipe.latent:
        masks.append(noise_mask(recipe))
    return any(not mask[:, :, 0].any() and mask.any() for mask in masks)


def noise_mask(recipe: Recipe) -> Tensor:
    """The LATENT's mask at the latent's size, with one channel."""
    batch, _, *size = recipe.samples.shape
    return comfy.utils.reshape_mask(recipe.latent["noise_mask"], (batch, 1, *size)).float()


def _tensors(value: Any) -> list[Tensor]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _check_size(socket: str, key: str, size: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """ComfyUI scales pictures and their mask to the latent's width and height, and pads a short mask."""
    right_length = size[0] == wanted[0] or (key == _UNKNOWN and size[0] < wanted[0])
    if not right_length or (key not in (_PICTURES, _UNKNOWN) and size != wanted):
        raise InputError(
            f"{socket} has {key} of {size} latents, rows and columns, but latent_image has {wanted}. "
            "Make both with the same node."
        )


def check(recipe: Recipe, plan: Plan) -> None:
    for socket, conditioning in (("positive", recipe.positive), ("negative", recipe.negative)):
        patches.check_conditioning([values for _, values in conditioning], socket)
        for _, values in conditioning:
            for key, axis in recipe.video.timed.items():
                for tensor in _tensors(values.get(key)):
                    _check_size(socket, key, tuple(tensor.shape[axis:]), tuple(recipe.samples.shape[2:]))
            if not plan.whole and (keys := [k for k in (*recipe.video.refused, "area") if values.get(k) is not None]):
                raise InputError(
                    f"{socket} has {keys[0]}, which cannot be cut into windows. Remove it, or make the clip one block."
                )


class Cutter:
    """`latents` is the video being made. Its finished part conditions the windows that continue from it."""

    def __init__(self, recipe: Recipe, plan: Plan, fps: float, latents: Tensor) -> None:
        self._recipe, self._plan, self._latents = recipe, plan, latents
        self._seconds_per_latent = recipe.video.frames_per_latent / fps
        self.mask = noise_mask(recipe) if "noise_mask" in recipe.latent else None

    @staticmethod
    def _settled(window: Window) -> Tensor:
        return torch.tensor([source.lead is None for source in window.sources for _ in source.latents])

    def denoise_mask(self, window: Window) -> Tensor | None:
        mask, settled = None if self.mask is None else self.mask[:, :, window.latents], self._settled(window)
        if self._recipe.video.pins and settled.any():
            batch, _, _, *cells = self._latents.shape
            mask = (torch.ones(batch, 1, len(settled), *cells) if mask is None else mask) * ~settled[:, None, None]
        return mask

    def _cut(self, value: Any, axis: int, latents: Sequence[int]) -> Any:
        if isinstance(value, list):
            return [self._cut(item, axis, latents) for item in value]
        index = torch.tensor(latents)
        cut = value.index_select(axis, index.clamp(max=value.shape[axis] - 1).to(value.device))
        return cut.index_fill(axis, (index >= value.shape[axis]).nonzero()[:, 0].to(value.device), 1)

    def _continue_pictures(self, values: dict[str, Any], window: Window) -> None:
        """Show an image-to-video model the finished latents that the window starts with."""
        settled, finished = self._settled(window)[:, None, None], self._latents[:, :, window.latents]
        pictures, unknown = values[_PICTURES], values[_UNKNOWN]
        if not settled.any() or pictures.shape[1] != finished.shape[1]:
            return
        pictures = comfy.utils.common_upscale(
            pictures.cpu(), finished.shape[-1], finished.shape[-2], "bilinear", "center"
        )
        pictures = comfy.utils.resize_to_batch_size(pictures, len(finished))
        if self._plan.settings.context_mode == "chain" and self._plan.settings.anchor:
            # Stable Video Infinity 2 Pro: the start image, the last latents unmarked, then zeros in place of grey.
            settled = settled & (torch.tensor(window.latents) > 0)[:, None, None]
            blank = self._recipe.experts[0].model.patcher.get_model_object("latent_format").process_out(0 * finished)
            pictures = torch.where(unknown.amin((0, 1, 3, 4)).cpu()[:, None, None] > 0, blank, pictures)
        else:
            values[_UNKNOWN] = unknown.cpu() * ~settled
        values[_PICTURES] = torch.where(settled, finished, pictures)

    def _region(self, mask: Tensor | None, window: Window, shares: Tensor) -> Tensor:
        """A prompt's mask over the window, as [batch, latents, height, width]."""
        _, _, _, height, width = self._latents.shape
        if mask is None:
            return shares.view(1, -1, 1, 1).expand(-1, -1, height, width)
        mask = mask.cpu()[(None,) * (4 - mask.ndim)]
        mask = mask[:, window.latents] if mask.shape[1] == self._latents.shape[2] else mask[:, :1]
        return comfy.utils.common_upscale(mask, width, height, "bilinear", "none") * shares.view(1, -1, 1, 1)

    def conditioning(self, conditioning: Conditioning, window: Window) -> Conditioning:
        cues = [timeline.cue(values) for _, values in conditioning]
        moments = [
            timeline.shares(cues, max(latent, window.kept.start) * self._seconds_per_latent)
            for latent in window.latents
        ]
        found = []
        for (text, values), cue in zip(conditioning, cues, strict=True):
            shares, values = torch.tensor([moment[cue] for moment in moments]), dict(values)
            if not shares.any():
                continue
            if not self._plan.whole:
                timed = self._recipe.video.timed.items()
                values |= {key: self._cut(values[key], axis, window.latents) for key, axis in timed if key in values}
                if _PICTURES in values and _UNKNOWN in values:
                    self._continue_pictures(values, window)
            if (shares < 1).any() or ("mask" in values and not self._plan.whole):
                values["mask"] = self._region(values.get("mask"), window, shares)
            found.append([text, values])
        return found
