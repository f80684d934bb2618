"""The base classes of an adapter for a VAE, with which workers decode."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from sparsp_core.models import mismatch

LEAST_ROWS = 2  # a convolution that pads by reflection needs them


class Steps(Protocol):
    """Decodes one video, piece by piece."""

    def feed(self, latents: Tensor, last: bool) -> Iterator[Tensor]:
        """Takes the next latents, and yields the pixels that are ready, as [1, channels, frames, height, width]."""


class AllAtOnce:
    """Decodes with the host's own method, which treats every `feed` as a whole video."""

    def __init__(self, network: Any) -> None:
        self._network = network

    def feed(self, latents: Tensor, last: bool) -> Iterator[Tensor]:
        yield self._network.decode(latents)


@dataclass(frozen=True)
class Overlap:
    """The numbers of extra latents that are decoded before and after a piece."""

    before: int = 6
    after: int = 6


class VaeAdapter(mismatch.Adapter):
    """Describes one family of VAEs. The defaults suit a convolutional decoder, whose rows the workers divide."""

    signed = True  # its pixels are in -1..1, and not in 0..1
    piece = 4  # latents that it is fed at a time, when all are at hand
    shortest = 3  # latents in a video that is long enough to validate and to time it

    def _unfit(self, error: Exception) -> Exception:
        return mismatch.of_vae(error)

    def owns(self, network: Any) -> bool:
        raise NotImplementedError

    def layers(self, network: Any) -> Any:
        """Returns the decoder's layers if workers divide those, or None if they divide the picture."""
        return None

    def carries(self, network: Any) -> bool:
        """Whether `steps` can take a video in pieces and still give the frames of a whole decode."""
        return True

    def steps(self, network: Any, share: tuple[int, int], shows: bool) -> Steps:
        """Returns the decoder of one video for one worker.

        `share` is its number of rows or layers, and their total. Its pixels are used only if it `shows`.
        """
        return AllAtOnce(network)

    def overlap(self, network: Any) -> Overlap:
        """Returns the overlap between a stream's pieces, for a VAE that carries no state from one to the next."""
        return Overlap()

    def adds_noise(self, network: Any) -> bool:
        return False

    def memory_scale(self, network: Any) -> float:
        """Returns the decoder's width as a fraction of the width that ComfyUI's memory estimate assumes."""
        return 1.0
