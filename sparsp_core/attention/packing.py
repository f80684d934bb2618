"""Tiles that lie one after another in a tensor, and the tables that describe them on its device."""

from functools import cached_property

import torch
from torch import Tensor

from sparsp_core.attention.tiles import starts_of, tile_means

SIZE_BITS = 8  # a piece is one number: its first token, shifted by this, plus its size


class Packing:
    """Describes tiles that lie one after another in a tensor.

    `tiles` has each tile's index in the window, and `sizes` its tokens. Both stay on the CPU. A copy from the CPU makes
    a card finish all its queued work, so each table is sent there once and kept.
    """

    def __init__(self, sizes: Tensor, device: torch.device, tiles: Tensor | None = None) -> None:
        self.sizes, self.device = sizes, device
        self.tiles = torch.arange(len(sizes)) if tiles is None else tiles
        self.tokens = int(sizes.sum())
        self._pieces: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def tiles_here(self) -> Tensor:
        return self.tiles.to(self.device)

    @cached_property
    def order(self) -> Tensor:
        """The places of the tiles, sorted by their index in the window."""
        return self.tiles.argsort().to(self.device)

    @cached_property
    def place_of_token(self) -> Tensor:
        """For each token, the place of its tile among these."""
        return torch.repeat_interleave(self.sizes).to(self.device)

    def pieces(self, most: int) -> Tensor:
        """The tiles cut into pieces of at most `most` tokens: [pieces, 3] of the piece, its tile's place and index."""
        if most not in self._pieces:
            counts = (self.sizes + most - 1) // most
            place = torch.repeat_interleave(counts)
            offset = (torch.arange(len(place)) - starts_of(counts)[place]) * most
            piece = ((starts_of(self.sizes)[place] + offset) << SIZE_BITS) + (self.sizes[place] - offset).clamp(
                max=most
            )
            self._pieces[most] = torch.stack([piece, place, self.tiles[place]], 1).to(self.device, torch.int32)
        return self._pieces[most]

    def padded(self, size: int) -> Tensor:
        """Returns [tiles, size] on the CPU: each tile's tokens, with its last one repeated to fill the row."""
        return starts_of(self.sizes)[:, None] + torch.arange(size).minimum(self.sizes[:, None] - 1)

    @cached_property
    def _uneven(self) -> tuple[int, Tensor, Tensor, Tensor] | None:
        """Tables for many tile sizes: the count before the first change, and the rest's tokens, padding and sizes."""
        runs = self.sizes.unique_consecutive(return_counts=True)[1]
        if len(runs) <= 2:
            return None
        even, size = int(runs[0]), int(self.sizes.max())
        sizes = self.sizes[even:, None]
        tables = self.padded(size)[even:], (torch.arange(size) >= sizes)[..., None], sizes.float()
        tokens, padding, lengths = (table.to(self.device) for table in tables)
        return even, tokens, padding, lengths

    def means(self, x: Tensor) -> Tensor:
        """Averages [heads, tokens, width] to [heads, tiles, width] in fp32, in a few launches whatever the sizes."""
        if self._uneven is None:
            return tile_means(x, self.sizes)
        even, tokens, padding, lengths = self._uneven
        rest = x[:, tokens].masked_fill_(padding, 0).sum(2, dtype=torch.float32) / lengths
        return torch.cat([tile_means(x, self.sizes[:even]), rest], 1)
