"""Fits a shot's prompts to its place in a film."""

import math
from collections.abc import Callable
from typing import Any

from sparsp_core.blocks import timeline
from sparsp_core.blocks.timeline import Conditioning
from sparsp_core.models.long_video import LongVideo, Timed
from sparsp_core.sampling import guides
from sparsp_core.sampling.conditioning import cut_to

Inputs = dict[str, Any]  # the keywords of `make_request`


def with_prompts(inputs: Inputs, change: Callable[[Conditioning], Conditioning]) -> Inputs:
    further = [change(prompt) for prompt in inputs.get("further_prompts", ())]
    return inputs | {name: change(inputs[name]) for name in ("positive", "negative")} | {"further_prompts": further}


def with_pictures_of(own: Conditioning, prompt: Conditioning, first: Conditioning, video: LongVideo) -> Conditioning:
    """Returns one of the sampler's other prompts for a shot whose positive is `own`. The sampler's is `first`.

    A node such as WanImageToVideo puts its pictures into both prompts, and the first shot's must not reach another.
    """
    if prompt is first or not prompt:
        return prompt and own
    shared = {key for key, value in prompt[0][1].items() if value is not None and value is first[0][1].get(key)}
    keys = {*shared, *video.timed, "clip_vision_output"} - {timeline.KEY}
    pictures = {key: value for key, value in own[0][1].items() if key in keys}
    return [[text, {k: v for k, v in values.items() if k not in keys} | pictures] for text, values in prompt]


def _moved(value: Any, timed: Timed, shift: int, length: int, own: int) -> Any:
    if isinstance(value, list):
        return [_moved(item, timed, shift, length, own) for item in value]
    has = own if timed.leading else value.shape[timed.axis] // timed.each + timed.after_first
    last = math.inf if timed.fits == "any" or timed.fill is not None else has - 1
    # Only the video's first latent may have the start image, so others before the shot's own repeat its second.
    latents = [int(min(max(n - shift, bool(n or shift)), last)) for n in range(length)]
    return value if not shift and has == length else cut_to(value, timed, latents, own)


def placed(
    prompt: Conditioning, video: LongVideo, fps: float, *, own: int, length: int, shift: int, frames: int
) -> Conditioning:
    """Returns a prompt for `own` latents as one for `length`, in which it starts `shift` latents and `frames` in."""

    def moved(values: dict[str, Any]) -> dict[str, Any]:
        timed = {key: how for key, how in video.timed.items() if values.get(key) is not None}
        cut = {key: _moved(values[key], how, shift, length, own) for key, how in timed.items()}
        changed = cut | guides.later(values, frames, video.frames(length))
        return {key: value for key, value in (values | changed).items() if value is not None or key not in changed}

    return timeline.later([[text, moved(values)] for text, values in prompt], frames / fps)
