"""What differs between VAEs when workers decode with them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from sparsp_core.host import mismatch


class Steps(Protocol):
    """One video's way through a decoder."""

    def feed(self, latents: Tensor, last: bool) -> Iterator[Tensor]:
        """The pixels that can be made by now, as [1, channels, frames, height, width]."""


class AllAtOnce:
    """The host's own decode, for which every feed is a whole video."""

    def __init__(self, network: Any) -> None:
        self._network = network

    def feed(self, latents: Tensor, last: bool) -> Iterator[Tensor]:
        yield self._network.decode(latents)


@dataclass(frozen=True)
class Overlap:
    """The latents that are decoded before and after a piece."""

    before: int = 6
    after: int = 6


class VaeFamily(mismatch.Adapter):
    """The defaults suit a decoder of convolutions. Workers divide its picture into bands of rows."""

    signed = True  # its pixels are in -1..1, and not in 0..1
    piece = 4  # latents that it is fed at a time, when all are at hand
    shortest = 3  # latents in a video that is long enough to try and to time it

    def _unfit(self, error: Exception) -> Exception:
        return mismatch.of_vae(error)

    def owns(self, network: Any) -> bool:
        raise NotImplementedError

    def layers(self, network: Any) -> Any:
        """The list of its layers, if workers divide those and not the picture."""
        return None

    def carries(self, network: Any) -> bool:
        """Whether its `steps` take a video in pieces and give the frames of a whole decode."""
        return True

    def steps(self, network: Any, share: tuple[int, int], shows: bool) -> Steps:
        """For a worker that has `share`: so many of so many rows or layers. Its pixels are used if it `shows`."""
        return AllAtOnce(network)

    def overlap(self, network: Any) -> Overlap:
        """For a stream, if it cannot carry on from piece to piece."""
        return Overlap()

    def adds_noise(self, network: Any) -> bool:
        return False

    def narrowness(self, network: Any) -> float:
        """Its width as a share of the one for which ComfyUI states the memory."""
        return 1.0
