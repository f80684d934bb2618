"""MiniMax H3's reference videos and sounds. One that is longer than a window gives each window its own part."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparsp_core.blocks.streams import Streams, WithSound
from sparsp_core.planner.windows import Plan, Window

REFERENCES = "minimax_refs"
_SLACK_FRAMES = 20  # of sound: a soundtrack is seldom cut to the very frame


def _part(whole: Tensor, axis: int, start: int, new: int, stop: int) -> Tensor:
    """Cuts a reference from `start` to `stop`. If it ends before the window's `new` part, takes as much of its end."""
    length = whole.shape[axis]
    first = start if length > new else max(0, length - (stop - start))
    return whole.narrow(axis, first, min(stop, length) - first)


class References:
    """Cuts long references to a plan's windows."""

    def __init__(self, plan: Plan, streams: Streams) -> None:
        self._streams, self._context = streams, plan.settings.context_latents
        self._longest = max((window.latents for window in plan.windows), key=len)
        self._whole = plan.whole

    def _long(self, reference: dict[str, Any]) -> tuple[bool, bool]:
        """Whether a reference's picture and its sound are longer than a window."""
        if self._whole or not isinstance(self._streams, WithSound):
            return False, False
        picture, sound = reference.get("latent"), reference.get("audio_latent")
        return (
            picture is not None and picture.shape[2] > len(self._longest),
            sound is not None and sound.shape[3] > len(self._streams.frames(self._longest)) + _SLACK_FRAMES,
        )

    def are_cut(self, references: Sequence[dict[str, Any]]) -> bool:
        return any(any(self._long(reference)) for reference in references)

    def of(self, reference: dict[str, Any], window: Window) -> dict[str, Any]:
        assert isinstance(self._streams, WithSound)
        start, stop = window.latents[0], window.kept.stop
        span, (picture, sound) = (start, min(start + self._context, stop - 1), stop), self._long(reference)
        if picture:
            own = _part(reference["latent"], 2, *span)
            reference = reference | {"latent": own, "latent_t": own.shape[2]}
        if sound:
            own = _part(reference["audio_latent"], 3, *(self._streams.borders[latent] for latent in span))
            reference = reference | {"audio_latent": own, "ref_audio_t": own.shape[3]}
        return reference
