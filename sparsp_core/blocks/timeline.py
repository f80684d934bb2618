"""Prompts that take over from each other along a video."""

from collections.abc import Sequence
from typing import Any, NoReturn

from sparsp_core.errors import InputError

KEY = "sparsp_timeline"
FPS_KEY = "sparsp_fps"  # in a LATENT that was made for a number of seconds
_FROM_THE_START = (0.0, 0.0)
_MODEL_INPUTS = "model_conds"

Conditioning = list[list[Any]]  # ComfyUI's: pairs of a text embedding and a dict of values


class _Refusal:
    """A model input that stops any other sampler, which would average the prompts, before its first model call."""

    def process_cond(self, **_: Any) -> NoReturn:
        raise InputError(
            "A Prompt Timeline is connected to a sampler that cannot follow its times, and would mix all its prompts "
            "throughout. Use SparSP Sampler or one of its Custom forms, or connect a single prompt to this sampler."
        )


def accepted(conditioning: Conditioning) -> Conditioning:
    """Returns the conditioning without its `_Refusal`, for a sampler that follows the times."""

    def without_refusal(values: dict[str, Any]) -> dict[str, Any]:
        if KEY not in values.get(_MODEL_INPUTS, ()):
            return values
        inputs = {name: value for name, value in values[_MODEL_INPUTS].items() if name != KEY}
        rest = {name: value for name, value in values.items() if name != _MODEL_INPUTS}
        return rest | {_MODEL_INPUTS: inputs} if inputs else rest

    return [[text, without_refusal(values)] for text, values in conditioning]


def cue(values: dict[str, Any]) -> tuple[float, float]:
    """When an entry's prompt starts to take over, and how long that takes, in seconds."""
    return values.get(KEY, _FROM_THE_START)


def extend(previous: Conditioning | None, conditioning: Conditioning, start: float, fade: float) -> Conditioning:
    for name, value in (("start_seconds", start), ("fade_seconds", fade)):
        if not 0 <= value < float("inf"):
            raise InputError(f"{name} is {value}. Set it to 0 or more.")
    if any(KEY in values for _, values in conditioning):
        raise InputError("conditioning is already a timeline. Connect it to previous, and the new prompt here.")
    if not previous and start:
        raise InputError(f"start_seconds is {start:g}, but nothing comes before it. Set it to 0, or connect previous.")
    if previous and start <= (latest := max(cue(values)[0] for _, values in previous)):
        order = ", or chain the entries in time order" if start else ", to the time at which this prompt takes over"
        raise InputError(
            f"start_seconds is {start:g}, but the previous prompt starts at {latest:g}. "
            f"Raise start_seconds above {latest:g}{order}."
        )
    if not previous:
        return [[text, {**values, KEY: (start, 0.0)}] for text, values in conditioning]
    return previous + [
        [text, {**values, KEY: (start, fade), _MODEL_INPUTS: {**values.get(_MODEL_INPUTS, {}), KEY: _Refusal()}}]
        for text, values in conditioning
    ]


def later(conditioning: Conditioning, seconds: float) -> Conditioning:
    """Returns a timeline whose prompts take over so much later. The first still holds from the start."""
    if not seconds or not any(KEY in values for _, values in conditioning):
        return conditioning

    def moved(start: float, fade: float) -> tuple[float, float]:
        return start + seconds if start else min(0.0, seconds), fade

    return [[text, values | {KEY: moved(*cue(values))}] for text, values in conditioning]


def joined(prompts: Sequence[Conditioning], starts: Sequence[float]) -> Conditioning:
    """Returns one timeline of these prompts or timelines. Each after the first takes over at its second in `starts`."""
    if not starts:
        return prompts[0]
    return [
        [text, values | {KEY: max(cue(values), (start, 0.0))}]
        for prompt, start, end in zip(prompts, [0.0, *starts], [*starts, float("inf")], strict=True)
        for text, values in prompt
        if cue(values)[0] < end
    ]


def unused(conditioning: Conditioning, seconds: float) -> list[str]:
    """Returns a note for each entry that is never reached in a video whose last latent is at `seconds`."""
    at_the_end = shares([cue(values) for _, values in conditioning], seconds)
    return [
        f"The Prompt Timeline entry at {start:g} s is never used, because the video ends at {seconds:.1f} s. "
        "Lower its start_seconds, or make the video longer."
        for (start, _), share in sorted(at_the_end.items())
        if start >= seconds and not share
    ]


def shares(cues: Sequence[tuple[float, float]], seconds: float) -> dict[tuple[float, float], float]:
    """Each cue's share of the prediction at this moment. They add up to 1."""
    left, found = 1.0, {}
    for start, fade in sorted(set(cues), reverse=True):
        risen = float(seconds >= start) if not fade else min(1.0, max(0.0, (seconds - start) / fade))
        found[start, fade] = left * risen
        left -= found[start, fade]
    return found
