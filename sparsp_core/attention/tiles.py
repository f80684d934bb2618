"""How a window's tokens are cut into tiles. Tiles depend on the window and the pattern, never on the layout."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsp_core.transport.values import record


@record
@dataclass(frozen=True)
class Grid:
    """A window's video tokens, numbered in raster order."""

    latents: int
    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def tokens(self) -> int:
        return self.latents * self.area

    def coordinates(self) -> Tensor:
        """Returns each token's latent, row and column, as [tokens, 3]."""
        return torch.cartesian_prod(*(torch.arange(n) for n in (self.latents, self.height, self.width)))

    def morton_order(self) -> Tensor:
        """The tokens along a Z-curve, on which neighbours in the list are neighbours in space and time."""
        where = self.coordinates()
        code = torch.zeros(self.tokens, dtype=torch.long)
        for bit in range(max(self.latents, self.height, self.width).bit_length()):
            code |= (((where >> bit) & 1) << (3 * bit + torch.tensor([2, 1, 0]))).sum(1)
        return code.argsort()


@dataclass(frozen=True, eq=False)
class Tiles:
    """Tokens grouped into tiles: `tokens` lists them tile by tile, and `sizes` says how many each tile has."""

    tokens: Tensor
    sizes: Tensor

    @classmethod
    def cut(cls, order: Tensor, size: int) -> "Tiles":
        return cls(order, (len(order) - torch.arange(0, len(order), size)).clamp(max=size))

    def __len__(self) -> int:
        return len(self.sizes)

    def per_token(self, values: Tensor) -> Tensor:
        """Repeats each tile's value, on the last axis, for each of its tokens."""
        return values.repeat_interleave(self.sizes.to(values.device), dim=-1, output_size=len(self.tokens))

    def join(self, other: "Tiles") -> "Tiles":
        return Tiles(torch.cat([self.tokens, other.tokens]), torch.cat([self.sizes, other.sizes]))

    def within(self, start: int, stop: int) -> tuple["Tiles", Tensor]:
        """The tiles cut down to the tokens start..stop, and the index that each remaining tile had."""
        kept = (self.tokens >= start) & (self.tokens < stop)
        sizes = torch.bincount(self.per_token(torch.arange(len(self)))[kept], minlength=len(self))
        return Tiles(self.tokens[kept], sizes[sizes > 0]), sizes.nonzero()[:, 0]


def starts_of(sizes: Tensor) -> Tensor:
    return sizes.cumsum(0) - sizes


def positions_of(sizes: Tensor, chosen: Tensor) -> Tensor:
    """Where the tokens of the chosen tiles lie, in the order chosen, when tiles of these sizes are packed."""
    lengths = sizes[chosen]
    return (starts_of(sizes)[chosen] - starts_of(lengths)).repeat_interleave(lengths) + torch.arange(int(lengths.sum()))


def tile_means(x: Tensor, sizes: Tensor) -> Tensor:
    """Averages [heads, tokens, width] to [heads, tiles, width] in fp32, in a fixed order, unlike index_add on CUDA."""
    lengths, counts = sizes.unique_consecutive(return_counts=True)
    means, token = [], 0
    for length, count in zip(lengths.tolist(), counts.tolist(), strict=True):
        means.append(x[:, token : token + length * count].unflatten(1, (count, length)).mean(2, dtype=torch.float32))
        token += length * count
    return joined(means) if means else x[:, :0].float()


def joined(parts: Sequence[Tensor], dim: int = 1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
