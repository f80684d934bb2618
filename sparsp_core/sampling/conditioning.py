"""Cuts a video's conditioning and noise mask to its windows, and shows each the finished video that it goes on from."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import comfy.utils
import torch
from torch import Tensor

from sparsp_core.blocks import timeline
from sparsp_core.blocks.streams import Streams
from sparsp_core.blocks.timeline import Conditioning
from sparsp_core.errors import InputError
from sparsp_core.models.long_video import LongVideo, Timed
from sparsp_core.models.wan.inputs import KEYFRAMED
from sparsp_core.patches import rules
from sparsp_core.planner.windows import Plan, Window
from sparsp_core.sampling import guides
from sparsp_core.sampling.latents import Latent, streams_of
from sparsp_core.sampling.references import REFERENCES, References
from sparsp_core.sampling.request import VideoRequest

_PICTURES, _UNKNOWN = "concat_latent_image", "concat_mask"
_GUIDING = "guiding_frame_index"  # HunyuanVideo then takes a window's first latent to be clean
_MOTION, _MOTION_LATENTS = "reference_motion", 19


def starts_from_image(request: VideoRequest) -> bool:
    masks = [values[_UNKNOWN] for _, values in request.positive if _UNKNOWN in values]
    if "noise_mask" in request.latent:
        masks.append(noise_mask(request))
    return any(not mask[:, :, 0].any() and mask.any() for mask in masks)


def mask_for(latents: Tensor, mask: Tensor | None) -> Tensor:
    """Returns a mask at the size of these latents, with one channel. None frees them all."""
    shape = (len(latents), 1, *latents.shape[2:])
    return torch.ones(()).expand(shape) if mask is None else comfy.utils.reshape_mask(mask, shape).float()


def noise_mask(request: VideoRequest) -> Tensor:
    return mask_for(request.samples, request.latent.get("noise_mask"))


def _mask_maxima(request: VideoRequest) -> list[float]:
    """The mask's highest value in each latent of the video."""
    return noise_mask(request).amax((0, 1, 3, 4))[: request.samples.shape[2] - request.appended].tolist()


def free_latents(request: VideoRequest) -> list[int]:
    """The latents that the mask lets change."""
    return [latent for latent, free in enumerate(_mask_maxima(request)) if free]


def pictures(request: VideoRequest) -> list[tuple[int, float]]:
    """The single latents that the mask holds between free ones, such as a start image, each with its mask."""
    free = [1.0, *_mask_maxima(request), 1.0] if "noise_mask" in request.latent else []
    return [(n, own) for n, own in enumerate(free[1:-1]) if own < 1 <= min(free[n], free[n + 2])]


def appended_guides(positive: Conditioning, latent: Latent) -> Tensor | None:
    """Returns a LATENT's LTX guides, with their mask as one more channel."""
    samples, mask = streams_of(latent["samples"])[0], streams_of(latent.get("noise_mask"))[0]
    if not (count := guides.appended(positive, samples)):
        return None
    return torch.cat([each[:, :, -count:].cpu() for each in (samples, mask_for(samples, mask))], 1)


def _tensors(value: Any) -> list[Tensor]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _check_fit(socket: str, key: str, tensor: Tensor, timed: Timed, wanted: tuple[int, ...]) -> None:
    size = tuple(tensor.shape[timed.axis :])
    right_length = size[0] == wanted[0] or (timed.fill is not None and size[0] < wanted[0])
    if timed.fits == "size" and size != wanted:
        found = f"{size} latents, rows and columns, but latent_image has {wanted}"
    elif timed.fits == "length" and not right_length:
        found = f"{size[0]} latents, but latent_image has {wanted[0]}"
    else:
        return
    raise InputError(f"{socket} has {key} of {found}. Make both with the same node, or with the same length.")


def _takes_pictures(request: VideoRequest) -> bool:
    return request.models[0].build_config["unet_config"].get("in_dim", 0) > request.samples.shape[1]


def check(request: VideoRequest, plan: Plan) -> None:
    wanted = tuple(request.samples.shape[2:])
    for model in (expert.model for expert in request.experts):
        for key, timed in request.video.timed_options.items():
            for tensor in _tensors(model.patcher.model_options["transformer_options"].get(key)):
                _check_fit(model.socket, key, tensor, timed, wanted)
    for socket, conditioning in request.named_prompts.items():
        rules.check_conditioning([values for _, values in conditioning], socket)
        for _, values in conditioning:
            if values.get(KEYFRAMED) and not _takes_pictures(request):
                raise InputError(f"{socket} has a SparSP Keyframe, but model takes no pictures. Load an i2v model.")
            guides.check_keyframes(values.get(guides.KEYFRAMES) or (), request.samples, socket, request.video)
            for key, timed in request.video.timed.items():
                for tensor in _tensors(values.get(key)):
                    _check_fit(socket, key, tensor, timed, wanted)
            if not plan.whole and (keys := [k for k in (*request.video.refused, "area") if values.get(k) is not None]):
                raise InputError(
                    f"{socket} has {keys[0]}, which cannot be cut into windows. Remove it, or make the clip one block."
                )


def new_frames(window: Window, video: LongVideo) -> range:
    """A window's frames after the finished ones that it starts with."""
    finished = sum(len(source.latents) for source in window.sources if source.lead is None)
    return range(video.frames(window.latents[0] + finished), video.frames(window.kept.stop))


def cut_to(value: Any, timed: Timed, latents: Sequence[int], length: int) -> Any:
    """The entries for these latents of a video of this `length`, or None if it has ended before them."""
    if isinstance(value, list):
        return [cut_to(item, timed, latents, length) for item in value]
    size, skipped = value.shape[timed.axis], int(timed.after_first)
    firsts = torch.tensor(latents[skipped:], dtype=torch.long) - skipped
    index = (timed.each * firsts[:, None] + torch.arange(timed.each)).flatten()
    if timed.leading and size > length:
        index = torch.cat([torch.arange(size - length), index + size - length])
    if timed.fill is None:
        index = index[index < size]
    cut = value.index_select(timed.axis, index.clamp(max=size - 1).to(value.device))
    if timed.fill is not None:
        cut.index_fill_(timed.axis, (index >= size).nonzero()[:, 0].to(value.device), timed.fill)
    return cut if len(index) else None


def noise_masks(request: VideoRequest) -> list[Tensor]:
    """Returns a one-channel noise mask for the picture and for any sound. A stream that has none is all free."""
    sound = [mask_for(request.sound.samples, request.sound.mask)] if request.sound else []
    return [noise_mask(request), *sound]


class Cutter:
    """Cuts conditioning to windows. `rows` is the video being made, whose finished part conditions later windows."""

    def __init__(
        self,
        request: VideoRequest,
        plan: Plan,
        fps: float,
        streams: Streams,
        rows: Tensor,
        own: guides.AppendedGuides | None,
    ) -> None:
        self._request, self._plan, self._fps, self._guides = request, plan, fps, own
        self._streams, self._rows, self._latents = streams, rows, streams.video(rows)
        self._masks, self._masked = noise_masks(request), "noise_mask" in request.latent
        self._references = References(plan, streams)

    def masks(self, latents: Sequence[int]) -> list[Tensor] | None:
        return self._streams.cut(self._masks, latents) if self._masked else None

    @staticmethod
    def _settled(window: Window) -> Tensor:
        return torch.tensor([source.lead is None for source in window.sources for _ in source.latents])

    def denoise_masks(self, window: Window) -> list[Tensor] | None:
        window = self.seen(window)
        if not (self._request.video.pins and self._settled(window).any()):
            return self.masks(window.latents)
        pieces = [
            [mask * (source.lead is not None) for mask in self._streams.cut(self._masks, source.latents)]
            for source in window.sources
        ]
        axes = (2, self._request.video.sound.axis) if self._request.video.sound else (2,)
        return [torch.cat(masks, axis) for masks, axis in zip(zip(*pieces, strict=True), axes, strict=True)]

    def seen(self, window: Window) -> Window:
        """Returns the part of a window that the model is given. With "motion", finished latents go beside it."""
        moving = tuple(source for source in window.sources if source.lead is not None)
        if self._request.video.goes_on_from == "motion" and self._follows_finished(window):
            return dataclasses.replace(window, sources=moving)
        return window

    @staticmethod
    def _follows_finished(window: Window) -> bool:
        pairs = itertools.pairwise(window.sources)
        return any(a.lead is None and b.lead is not None and a.latents.stop == b.latents.start for a, b in pairs)

    def _normalised(self, latents: Tensor) -> Tensor:
        return self._request.experts[0].model.patcher.get_model_object("latent_format").process_in(latents)

    def input(self, window: Window, x: Tensor) -> Tensor:
        """The window's noisy latents, as the model is given them."""
        video, settled = self._request.video, self._settled(window)
        clean = int(settled.sum()) if video.goes_on_from == "clean" else 0
        if settled[0] and any(_GUIDING in values for _, values in self._request.positive):
            clean = 1
        if clean:
            x = torch.cat([self._normalised(self._latents[:, :, window.latents[:clean]]), x[:, :, clean:]], 2)
        if video.first is not None and window.latents[0] == 0:
            x = torch.cat([self._normalised(video.first).expand(len(x), -1, -1, -1, -1), x[:, :, 1:]], 2)
        return x[:, :, -len(self.seen(window).latents) :]

    def options(self, options: dict[str, Any], window: Window) -> dict[str, Any]:
        timed, length = self._request.video.timed_options.items(), self._latents.shape[2]
        return options | {
            key: cut_to(options[key], how, window.latents, length) for key, how in timed if key in options
        }

    def values(self, values: dict[str, Any], whole: Window) -> dict[str, Any]:
        """A prompt's values, cut to a window."""
        if self._plan.whole and not self._request.redo:
            return values
        video, window, length = self._request.video, self.seen(whole), self._latents.shape[2]
        afresh = video.goes_on_from == "clean" and self._follows_finished(window)  # conditioned like the first clip
        latents = range(len(window.latents)) if afresh else window.latents
        cut = {key: cut_to(values[key], how, latents, length) for key, how in video.timed.items() if key in values}
        values = {key: value for key, value in (values | cut).items() if value is not None or key not in cut}
        if window.latents[0] and not self._settled(window)[0]:
            values.pop(_GUIDING, None)
        if video.goes_on_from == "motion" and (start := window.latents[0]):
            values.pop(_MOTION, None)
            if window is not whole:
                values[_MOTION] = self._latents[:, :, max(0, start - _MOTION_LATENTS) : start].clone()
        if video.goes_on_from == "pictures" and _PICTURES in values and _UNKNOWN in values:
            self._continue_pictures(values, window)
        if video.goes_on_from == "guide":
            values[guides.KEYFRAMES] = self._keyframes(values.get(guides.KEYFRAMES) or (), window) or None
            if given := values.get(REFERENCES):
                values[REFERENCES] = [self._references.of(reference, window) for reference in given]
        return values

    def _keyframes(self, given: Sequence[dict[str, Any]], window: Window) -> list[dict[str, Any]]:
        """Returns a window's keyframes: the finished end with its sound, and the workflow's guides after it."""
        video, start = self._request.video, window.latents[0]
        finished = range(start, start + int(self._settled(window).sum()))
        found = guides.keyframes_in(given, new_frames(window, video), video.frames(start), video)
        if not finished:
            return found
        return [guides.going_on_from(*self._streams.parts(self._rows[:, :, start : finished.stop], finished)), *found]

    def _continue_pictures(self, values: dict[str, Any], window: Window) -> None:
        """Show an image-to-video model the finished latents that the window starts with."""
        settled, finished = self._settled(window)[:, None, None], self._latents[:, :, window.latents]
        if self._request.redo:  # and those that a redo keeps, on both sides of its range
            kept = (self._masks[0][:, :, window.latents].amax((0, 1, 3, 4)) == 0).cpu()[:, None, None]
            settled, finished = settled | kept, self._request.samples[:, :, window.latents].cpu().where(kept, finished)
        pictures, unknown = values[_PICTURES], values[_UNKNOWN]
        if not settled.any() or pictures.shape[1] != finished.shape[1]:
            return
        pictures = comfy.utils.common_upscale(
            pictures.cpu(), finished.shape[-1], finished.shape[-2], "bilinear", "center"
        )
        pictures = comfy.utils.resize_to_batch_size(pictures, len(finished))
        if self._request.video.infinity and self._plan.settings.context_mode == "chain" and self._plan.settings.anchor:
            # Stable Video Infinity 2 Pro: the start image, the last latents unmarked, then zeros in place of grey.
            settled = settled & (torch.tensor(window.latents) > 0)[:, None, None]
            latent_format = self._request.experts[0].model.patcher.get_model_object("latent_format")
            blank = latent_format.process_out(torch.zeros_like(finished))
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

    def conditioning(self, conditioning: Conditioning, whole: Window, over: Callable[[Tensor], Tensor]) -> Conditioning:
        """Cuts conditioning to a window. `over` spreads a prompt's mask of the picture over all the model's input."""
        cues, window = [timeline.cue(values) for _, values in conditioning], self.seen(whole)
        moments = [
            timeline.shares(cues, self._request.video.last_frame(max(latent, window.kept.start)) / self._fps)
            for latent in window.latents
        ]
        found = []
        for (text, values), cue in zip(conditioning, cues, strict=True):
            shares, values = torch.tensor([moment[cue] for moment in moments]), dict(values)
            if not shares.any():
                continue
            values = self.values(values, whole)
            if (shares < 1).any() or ("mask" in values and not self._plan.whole):
                values["mask"] = over(self._region(values.get("mask"), window, shares))
            found.append([text, values | (self._guides.values(window) if self._guides else {})])
        return found
