"""Describes how a family of models treats time, so that its videos can be long and streamed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor


@dataclass(frozen=True)
class Timed:
    """A conditioning value with `each` entries for a latent along this `axis`.

    It must have the latent's "size", or its "length", or may have "any". Where it ends early, a window gets the
    `fill` value, or fewer entries if there is none. With `after_first`, the model lays it over a window from the second
    latent on. With `leading`, its entries beyond the video's come first, and go to every window.
    """

    axis: int = 2
    each: int = 1
    fits: Literal["size", "length", "any"] = "size"
    fill: float | None = None
    after_first: bool = False
    leading: bool = False


@dataclass(frozen=True, kw_only=True)
class SoundStream:
    """A model's sound latent: `per_second` frames along `axis`. `frame` is its other sizes, apart from the batch.

    If it is `optional`, the model also takes a latent without it. If it is `normalised`, the stock node that decodes it
    is VAE Decode Audio, which turns a loud sound down.
    """

    axis: int
    per_second: float
    frame: tuple[int, int]
    picture_channels: int
    optional: bool = False
    normalised: bool = False


@dataclass(frozen=True, kw_only=True)
class LongVideo:
    """The settings that block-wise sampling (DualParal) and streaming need for one family of models.

    `timed` has the conditioning values and `timed_options` the transformer options with a time axis, and `refused`
    names values that cannot be cut into windows. With `pins`, the model takes clean latents as they are, marked by a
    zero in the denoise mask. `mode` is what `auto` means, and `chain_latents` the usual context in `chain`.

    `goes_on_from` says how a window is shown the finished latents that it starts with: as an image-to-video model's
    "pictures" (with `infinity`, an anchor means Stable Video Infinity's layout), "clean" in the place of the noisy
    ones, as "motion" beside the window, or as a "guide". `first` takes the place of the video's first latents in every
    call.

    A video that is longer than `trained_latents` has windows of `window_latents`, if that is set. With a `rhythm`, the
    latents' numbers of frames repeat in this pattern, and a window starts where the pattern does.
    """

    trained_latents: int
    frames_per_latent: int
    pixels_per_cell: int
    fps: float
    timed: Mapping[str, Timed]
    timed_options: Mapping[str, Timed] = field(default_factory=dict)
    refused: Sequence[str] = ()
    pins: bool = False
    can_cache: bool = False
    mode: str = "blend"
    chain_latents: int = -1
    goes_on_from: Literal["pictures", "clean", "motion", "guide"] = "pictures"
    infinity: bool = False
    first: Tensor | None = None
    window_latents: int = 0
    rhythm: tuple[int, ...] = ()
    sound: SoundStream | None = None

    def frames(self, latents: int) -> int:
        if not self.rhythm:
            return max(0, 1 + self.frames_per_latent * (latents - 1))
        rounds, rest = divmod(max(0, latents), len(self.rhythm))
        return rounds * sum(self.rhythm) + sum(self.rhythm[:rest])

    @property
    def least_latents(self) -> int:
        """The length of the shortest video. Longer ones add whole rounds of the rhythm to it."""
        return 2 if self.rhythm else 1

    @property
    def round_latents(self) -> int:
        """The latents in one round of the rhythm, which is the step from one possible length to the next."""
        return len(self.rhythm) or 1

    def sound_frames(self, latents: int, fps: float) -> int:
        """How many frames of sound a video's first latents last."""
        return round(self.frames(latents) / fps * self.sound.per_second) if self.sound else 0

    def last_frame(self, latent: int) -> int:
        return self.frames(latent + 1) - 1
