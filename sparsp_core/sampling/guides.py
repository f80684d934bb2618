"""Pictures, clips and sounds that are tied to a moment of the video, each brought to the windows that show it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.ldm.common_dit
import torch
from torch import Tensor

from sparsp_core.blocks.timeline import Conditioning
from sparsp_core.errors import InputError
from sparsp_core.models.long_video import LongVideo
from sparsp_core.planner.windows import Window

_PLACES, _ENTRIES = "keyframe_idxs", "guide_attention_entries"  # LTX's
KEYFRAMES, _AT = "minimax_keyframes", "resolved_frame_index"  # MiniMax H3's


def _guided(conditioning: Conditioning) -> dict[str, Any] | None:
    return next((values for _, values in conditioning if values.get(_PLACES) is not None), None)


def tokens_in(conditioning: Conditioning) -> int:
    """How many tokens of LTX's guides a prompt places."""
    return values[_PLACES].shape[2] if (values := _guided(conditioning)) else 0


def joined(prompts: Sequence[Conditioning]) -> dict[str, Any]:
    """Returns the values that place the LTX guides of all these prompts, in their order."""
    found = [values for prompt in prompts if (values := _guided(prompt))]
    entries = [entry for values in found for entry in values.get(_ENTRIES) or ()]
    places = {_PLACES: torch.cat([values[_PLACES] for values in found], 2)} if found else {}
    return places | ({_ENTRIES: entries} if entries else {})


def appended(conditioning: Conditioning, samples: Tensor) -> int:
    """How many of the last latents are LTX's guides."""
    count, rest = divmod(tokens_in(conditioning), math.prod(samples.shape[3:]))
    if rest or count >= samples.shape[2]:
        raise InputError(
            "positive has guides that were added to another latent than latent_image. Connect the guide node's own "
            "latent, or pass both through LTXVCropGuides first."
        )
    return count


class AppendedGuides:
    """LTX's guides, taken off the end of a latent that is `length` long without them. `mask` has one channel."""

    def __init__(self, positive: Conditioning, latents: Tensor, mask: Tensor, length: int, video: LongVideo) -> None:
        values = _guided(positive)
        assert values
        self.latents, self.mask, self._stride = latents, mask, video.frames_per_latent
        self._places = values[_PLACES].unflatten(2, (latents.shape[2], -1))  # [batch, axis, guide, token, start or end]
        self._entries = values.get(_ENTRIES) or ()
        starts = self._places[0, 0].flatten(1)[:, 0].tolist()  # older hosts have no ends
        # A guide from before the video's beginning is a reference, and has no latent.
        self._moments = [min(length - 1, math.ceil(start / self._stride)) if start >= 0 else None for start in starts]

    def chosen(self, window: Window) -> list[int]:
        """Returns the guides that a window shows. A dropped first latent is a lead-in or an anchor, and shows none."""
        shown = set(window.latents[bool(window.dropped) :])
        return [guide for guide, moment in enumerate(self._moments) if moment is None or moment in shown]

    def _entry(self, entry: dict[str, Any], own: Sequence[int]) -> dict[str, Any]:
        count, mask = entry["latent_shape"][0], entry["pixel_mask"]
        if mask is not None and mask.shape[2] > 1 and len(own) < count:
            each = (mask.shape[2] - 1) // (count - 1)
            spans = [mask[:, :, 1 + each * (n - 1) : 1 + each * n] if n and each else mask[:, :, :1] for n in own]
            mask = torch.cat([span.float().mean(2, keepdim=True) for span in spans], 2)
        sizes = {"pre_filter_count": len(own) * self._places.shape[3], "pixel_mask": mask}
        return entry | sizes | {"latent_shape": [len(own), *entry["latent_shape"][1:]]}

    @staticmethod
    def without(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in (_PLACES, _ENTRIES)}

    def values(self, window: Window) -> dict[str, Any]:
        """Returns the values that place a window's guides, to be added to every prompt's conditioning."""
        if not (chosen := self.chosen(window)):
            return {}
        places = self._places[:, :, chosen].clone()
        timed = [row for row, guide in enumerate(chosen) if self._moments[guide] is not None]
        origin = window.latents[-1] + 1 - len(window.latents)  # the latent that the model takes for the first frame
        places[:, 0, timed] = (places[:, 0, timed] - self._stride * origin).clamp(min=0)
        entries, first = [], 0
        for entry in self._entries:
            count = entry["latent_shape"][0]
            if own := [guide - first for guide in chosen if first <= guide < first + count]:
                entries.append(self._entry(entry, own))
            first += count
        return {_PLACES: places.flatten(2, 3)} | ({_ENTRIES: entries} if entries else {})


def later(values: dict[str, Any], frames: int, length: int) -> dict[str, Any]:
    """Returns a prompt's guides, so many frames later, in a video of this `length` in frames."""
    moved = {}
    if (places := values.get(_PLACES)) is not None:
        moved[_PLACES] = places.clone()
        moved[_PLACES][:, 0] += frames * (places[:, 0] >= 0)
    if keyframes := values.get(KEYFRAMES):
        inside = [guide | {_AT: guide[_AT] + frames} for guide in keyframes if 0 <= guide[_AT] + frames < length]
        moved[KEYFRAMES] = inside or None
    return moved


def _padded(picture: Tensor) -> Tensor:
    """Pads a guide to whole tokens, as MiniMax H3 pads the video but not its guides."""
    return comfy.ldm.common_dit.pad_to_patch_size(picture, (1, 2, 2))


def check_keyframes(keyframes: Sequence[dict[str, Any]], samples: Tensor, socket: str, video: LongVideo) -> None:
    def tokens(picture: Tensor) -> int:
        return math.prod(math.ceil(cells / 2) for cells in picture.shape[3:])

    def size(picture: Tensor) -> str:
        return f"{picture.shape[4] * video.pixels_per_cell}x{picture.shape[3] * video.pixels_per_cell}"

    for guide in keyframes:
        if (clip := guide.get("latent")) is not None and tokens(clip) != tokens(samples):
            raise InputError(
                f"{socket} has a guide of {size(clip)} pixels, but latent_image is {size(samples)}. "
                "Connect the same latent to the guide's node and to the sampler."
            )


def _chunks(guide: dict[str, Any], video: LongVideo) -> Iterator[tuple[range, range]]:
    """The latents and the frames of each part of a guide clip that MiniMax H3's VAE has encoded by itself."""
    length, size = 0 if guide.get("latent") is None else guide["latent"].shape[2], len(video.rhythm)
    for first in range(0, length, size):
        latents = range(first, min(first + size, length))
        start = math.floor(guide[_AT])  # other packs place guides between frames
        yield latents, range(start + video.frames(first), start + video.frames(latents.stop))


def splits_a_chunk(keyframes: Sequence[dict[str, Any]], frame: int, video: LongVideo) -> bool:
    return any(frame in span[1:] for guide in keyframes for _, span in _chunks(guide, video))


def keyframes_in(
    keyframes: Sequence[dict[str, Any]], frames: range, origin: int, video: LongVideo
) -> list[dict[str, Any]]:
    """What MiniMax H3's guides have of these frames, in a window that begins at the frame `origin`.

    A clip goes back to the beginning of its chunk, since the model takes its first latent for a single frame. Where
    that lies before the window, the chunk's other latents are each a guide of their own, which keeps them in place.
    """
    assert video.sound
    found, each = [], video.sound.per_second / video.fps
    for guide in keyframes:
        at = guide[_AT]
        reaching = (n for latents, span in _chunks(guide, video) if span.stop > frames.start for n in latents)
        shown = [n for n in reaching if origin <= at + video.frames(n) < frames.stop]
        for n in shown:
            begins_chunk = n % len(video.rhythm) == 0
            own = guide["latent"][:, :, n : (shown[-1] if begins_chunk else n) + 1]
            found.append({_AT: at + video.frames(n) - origin, "latent": _padded(own)})
            if begins_chunk:
                break
        if (sound := guide.get("audio_latent")) is not None:
            start, stop = (max(0, round((frame - at) * each)) for frame in (frames.start, frames.stop))
            if (own := sound[..., start:stop]).numel():
                found.append({_AT: at + start / each - origin, "audio_latent": own})
    return found


def going_on_from(picture: Tensor, sound: Tensor) -> dict[str, Any]:
    """The guide that Add Guide for MiniMax H3 makes of a finished end, at frame 0."""
    return {_AT: 0, "latent": _padded(picture.clone()), "audio_latent": sound.clone()}
