"""Who holds which keys of a window, and which of them must travel to whom."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sparsp_core.attention.mask import TileMask
from sparsp_core.attention.patterns import Pattern, Radial, Rows
from sparsp_core.attention.tiles import Grid, Tiles, positions_of
from sparsp_core.transport.values import record


@record
@dataclass(frozen=True)
class Lookahead:
    """Keys that another window left in the feature cache: `count` of its latents, from `first`."""

    grid: Grid
    owners: tuple[int, ...]
    first: int
    count: int


@record
@dataclass(frozen=True)
class Spread:
    """A window laid over the ranks. `owners` has a rank for each query tile."""

    grid: Grid
    pattern: Pattern
    ranks: int
    owners: tuple[int, ...]
    ahead: Lookahead | None = None

    def _keys_of(self, grid: Grid, owners: tuple[int, ...]) -> tuple[Tiles, Tensor]:
        tiles = self.pattern.key_tiles(grid)
        query_size, key_size = self.pattern.tile_sizes(grid)
        return tiles, torch.tensor(owners)[torch.arange(len(tiles)) * key_size // query_size]

    def keys(self) -> tuple[Tiles, Tensor]:
        """All key tiles and their owners. Cached keys keep the tiles and owners that they had, and come last."""
        tiles, owners = self._keys_of(self.grid, self.owners)
        if self.ahead is None:
            return tiles, owners
        theirs, their_owners = self._keys_of(self.ahead.grid, self.ahead.owners)
        start = self.ahead.first * self.grid.area
        cached, kept = theirs.within(start, start + self.ahead.count * self.grid.area)
        moved = Tiles(cached.tokens - start + self.grid.tokens, cached.sizes)
        return tiles.join(moved), torch.cat([owners, their_owners[kept]])


@dataclass(frozen=True, eq=False)
class Parcel:
    """Key tiles of one owner that go to the same readers, so one upload serves them all."""

    owner: int
    readers: tuple[int, ...]
    tiles: Tensor


def parcels_for(needs: Tensor, key_owners: Tensor) -> list[Parcel]:
    """`needs` is [ranks, key tiles]. Each tile goes once to each other rank that needs it, and to no other."""
    groups: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    for tile, (owner, wanted) in enumerate(zip(key_owners.tolist(), needs.T.tolist(), strict=True)):
        if readers := tuple(rank for rank, wants in enumerate(wanted) if wants and rank != owner):
            groups.setdefault((owner, readers), []).append(tile)
    return [Parcel(owner, readers, torch.tensor(tiles)) for (owner, readers), tiles in sorted(groups.items())]


class Routing:
    """One rank's view of a spread. A rank keeps its tokens packed tile by tile, in the order of the tiles."""

    def __init__(self, spread: Spread, rank: int, device: torch.device) -> None:
        self.spread, self.rank, self.device = spread, rank, device
        self.others = [other for other in range(spread.ranks) if other != rank]
        self.queries, self.query_owners = spread.pattern.query_tiles(spread.grid), torch.tensor(spread.owners)
        self.keys, self.key_owners = spread.keys()
        self.query_tiles = [(self.query_owners == r).nonzero()[:, 0] for r in range(spread.ranks)]
        self.key_tiles = [(self.key_owners == r).nonzero()[:, 0] for r in range(spread.ranks)]
        self.key_sizes = [self.keys.sizes[tiles] for tiles in self.key_tiles]
        self.tokens = self.queries.tokens[positions_of(self.queries.sizes, self.query_tiles[rank])].to(device)

    def rows(self, tiles: Tensor) -> Rows:
        return Rows(tiles, self.queries.sizes[tiles], self.keys.sizes)

    @cached_property
    def static(self) -> Tensor:
        assert isinstance(self.spread.pattern, Radial)
        return self.spread.pattern.mask(self.spread.grid, self.keys)

    def _mask(self, rows: Tensor, columns: Tensor) -> TileMask:
        allowed = self.static[rows][None, :, columns].to(self.device)
        return TileMask(allowed, self.queries.sizes[rows], self.keys.sizes[columns])

    @cached_property
    def mask_by_rank(self) -> TileMask:
        """The static mask for all queries and keys, packed rank by rank."""
        return self._mask(torch.cat(self.query_tiles), torch.cat(self.key_tiles))

    @cached_property
    def parcels(self) -> list[Parcel]:
        return parcels_for(torch.stack([self.static[tiles].any(0) for tiles in self.query_tiles]), self.key_owners)

    @cached_property
    def outgoing(self) -> list[tuple[tuple[int, ...], Tensor]]:
        """For each parcel that this rank sends, its readers and where its tokens lie here."""
        mine, sizes = self.key_tiles[self.rank], self.key_sizes[self.rank]
        return [
            (parcel.readers, positions_of(sizes, torch.searchsorted(mine, parcel.tiles)).to(self.device))
            for parcel in self.parcels
            if parcel.owner == self.rank
        ]

    @cached_property
    def incoming(self) -> list[Parcel]:
        return [parcel for parcel in self.parcels if self.rank in parcel.readers]

    @cached_property
    def masks(self) -> tuple[TileMask, TileMask, TileMask]:
        """This rank's static mask for its own keys, for the incoming ones, and for both in that order."""
        mine = self.key_tiles[self.rank]
        both = self._mask(self.query_tiles[self.rank], torch.cat([mine, *(p.tiles for p in self.incoming)]))
        return both.columns(slice(len(mine))), both.columns(slice(len(mine), None)), both
