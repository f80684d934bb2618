"""A block-sparse mask over packed tiles, with the forms of it that the kernels read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sparsp_core.attention.partial import Partial
from sparsp_core.attention.tiles import starts_of

PIECE = 64


def _pieces(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Cut tiles into pieces of at most PIECE tokens: each piece's tile, and [pieces, 2] of first token and size."""
    counts = (sizes + PIECE - 1) // PIECE
    tile = torch.repeat_interleave(counts)
    offset = (torch.arange(len(tile)) - starts_of(counts)[tile]) * PIECE
    return tile, torch.stack([starts_of(sizes)[tile] + offset, (sizes[tile] - offset).clamp(max=PIECE)], 1)


@dataclass(frozen=True, eq=False)
class TileMask:
    """`allowed` is [heads or 1, query tiles, key tiles], on the tensors' device. The sizes are on the CPU."""

    allowed: Tensor
    q_sizes: Tensor
    k_sizes: Tensor

    def columns(self, chosen: Tensor | slice) -> "TileMask":
        return TileMask(self.allowed[:, :, chosen], self.q_sizes, self.k_sizes[chosen])

    @cached_property
    def lists(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The mask as compressed rows of pieces, in int32 on its device.

        Gives each query piece's tile, the query pieces, the key pieces, where each row of the mask starts
        in the last list, and the key pieces that the rows allow.
        """
        (q_tile, q_pieces), (k_tile, k_pieces) = _pieces(self.q_sizes), _pieces(self.k_sizes)
        rows = self.allowed[:, :, k_tile.to(self.allowed.device)].flatten(0, 1)
        offsets = torch.nn.functional.pad(rows.sum(1).cumsum(0), (1, 0))

        def ready(values: Tensor) -> Tensor:
            return values.to(self.allowed.device, torch.int32).contiguous()

        return ready(q_tile), ready(q_pieces), ready(k_pieces), ready(offsets), ready(rows.nonzero()[:, 1])


Kernel = Callable[[Tensor, Tensor, Tensor, TileMask], Partial]


def plain(q: Tensor, k: Tensor, v: Tensor, mask: TileMask) -> Partial:
    """The definition that kernels are checked against: all the scores, in fp32, with the masked ones removed."""
    allowed = mask.allowed.repeat_interleave(mask.q_sizes.to(q.device), 1)
    allowed = allowed.repeat_interleave(mask.k_sizes.to(q.device), 2)
    scores = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).masked_fill(~allowed, -torch.inf)
    return Partial((scores.softmax(-1).nan_to_num(0) @ v.float()).to(q.dtype), scores.logsumexp(-1))
