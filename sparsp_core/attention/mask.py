"""A block-sparse mask over packed tiles, and what a kernel must compute from it."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sparsp_core.attention.packing import Packing
from sparsp_core.attention.partial import Partial, merge


class Pooled(NamedTuple):
    """An estimate of the keys that a mask leaves out, one for each query tile, in fp32.

    `lse` [heads, tiles] is for keys less their `centre` [heads, 1, width]. Kernels see the keys as they are, so they
    add each query's score for the centre.
    """

    out: Tensor
    lse: Tensor
    centre: Tensor


@dataclass(frozen=True, eq=False)
class TileMask:
    """`allowed` is [heads or 1, these query tiles, all the window's key tiles]. `keys` are the tiles at hand.

    A kernel may keep what it derives from the mask in `derived`, so that a static mask pays for it once.
    """

    allowed: Tensor
    queries: Packing
    keys: Packing
    pooled: Pooled | None = None
    derived: dict[int, Tensor] = field(default_factory=dict, init=False)

    @property
    def at_hand(self) -> Tensor:
        """`allowed` for the key tiles at hand, in their order."""
        return self.allowed.index_select(2, self.keys.tiles_here)

    def complete(self, q: Tensor, exact: Partial, prior: Partial | None) -> Partial:
        """Merge attention to the allowed keys with the pooled estimate and with an earlier part."""
        parts = [exact] if prior is None else [exact, prior]
        if self.pooled is not None:
            out, lse, centre = self.pooled
            place, shift = self.queries.place_of_token, (q.float() @ centre.mT)[..., 0] * q.shape[-1] ** -0.5
            parts.append(Partial(out.to(q.dtype)[:, place], lse[:, place] + shift))
        return merge(parts)


class Kernel(Protocol):
    """Attention on [heads, tokens, width] under a mask, merged with a `prior` part over other keys."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: TileMask, prior: Partial | None = None) -> Partial: ...


def plain(q: Tensor, k: Tensor, v: Tensor, mask: TileMask, prior: Partial | None = None) -> Partial:
    """The definition that kernels are checked against: all the scores, with the masked ones removed.

    It computes in fp64, which no switch of PyTorch's makes less exact.
    """
    allowed = mask.at_hand[:, mask.queries.place_of_token][:, :, mask.keys.place_of_token]
    scores = (q.double() @ k.double().mT * q.shape[-1] ** -0.5).masked_fill(~allowed, -torch.inf)
    exact = Partial((scores.softmax(-1).nan_to_num(0) @ v.double()).to(q.dtype), scores.logsumexp(-1).float())
    return mask.complete(q, exact, prior)
