"""Who holds which keys of a window, and which of them must travel to whom."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sparsp_core.attention.mask import TileMask
from sparsp_core.attention.packing import Packing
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
    """How a window's tokens are divided among the ranks. `owners` has a rank for each query tile."""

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
class Transfer:
    """Key tiles of one owner that go to the same readers, so one upload serves them all."""

    owner: int
    readers: tuple[int, ...]
    tiles: Tensor


def transfers_for(needs: Tensor, key_owners: Tensor) -> list[Transfer]:
    """Plans transfers from `needs` [ranks, key tiles]. A tile goes once to just those other ranks that need it."""
    groups: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    for tile, (owner, wanted) in enumerate(zip(key_owners.tolist(), needs.T.tolist(), strict=True)):
        if readers := tuple(rank for rank, wants in enumerate(wanted) if wants and rank != owner):
            groups.setdefault((owner, readers), []).append(tile)
    return [Transfer(owner, readers, torch.tensor(tiles)) for (owner, readers), tiles in sorted(groups.items())]


class Routing:
    """One rank's view of a spread. A rank keeps its tokens packed tile by tile, in the order of the tiles.

    Everything here depends on the shapes alone, so it is built once and stays on the device.
    """

    def __init__(self, spread: Spread, rank: int, device: torch.device) -> None:
        self.spread, self.rank, self.device = spread, rank, device
        self.others = [other for other in range(spread.ranks) if other != rank]
        self.queries, self.query_owners = spread.pattern.query_tiles(spread.grid), torch.tensor(spread.owners)
        self.keys, self.key_owners = spread.keys()
        self.query_tiles = [(self.query_owners == r).nonzero()[:, 0] for r in range(spread.ranks)]
        self.key_tiles = [(self.key_owners == r).nonzero()[:, 0] for r in range(spread.ranks)]
        self.query_counts = [int(self.queries.sizes[tiles].sum()) for tiles in self.query_tiles]
        self.keys_of = [self._keys([tiles]) for tiles in self.key_tiles]
        self.all_keys = self._keys(self.key_tiles)  # packed rank by rank, like `all_rows`
        self.other_keys = self._keys([self.key_tiles[other] for other in self.others])
        self.own_rows, self.all_rows = self._rows(self.query_tiles[rank]), self._rows(torch.cat(self.query_tiles))
        self.own = self.queries.tokens[positions_of(self.queries.sizes, self.query_tiles[rank])]
        self.tokens = self.own.to(device)  # `own` stays on the CPU
        self.in_raster_order = spread.ranks == 1 and bool((self.own.diff() == 1).all())
        self._latent_rows: dict[tuple[int, int], Tensor] = {}

    def _keys(self, parts: list[Tensor]) -> Packing:
        tiles = torch.cat([torch.arange(0), *parts])
        return Packing(self.keys.sizes[tiles], self.device, tiles)

    def _rows(self, tiles: Tensor) -> Rows:
        return Rows(Packing(self.queries.sizes[tiles], self.device, tiles), self.keys.sizes)

    def rows_of_latents(self, first: int, count: int) -> Tensor:
        """Where this rank's tokens of these latents lie."""
        if (first, count) not in self._latent_rows:
            latent = self.own // self.spread.grid.area - first
            self._latent_rows[first, count] = ((latent >= 0) & (latent < count)).nonzero()[:, 0].to(self.device)
        return self._latent_rows[first, count]

    @cached_property
    def packed_order(self) -> tuple[Tensor, Tensor] | None:
        """All ranks' tokens one rank after another, and the order that undoes that. None if it is raster order."""
        tokens = self.queries.tokens[positions_of(self.queries.sizes, torch.cat(self.query_tiles))]
        return None if bool((tokens.diff() == 1).all()) else (tokens.to(self.device), tokens.argsort().to(self.device))

    @cached_property
    def density(self) -> float:
        return self.spread.pattern.density(self.spread.grid)

    @cached_property
    def static(self) -> Tensor:
        assert isinstance(self.spread.pattern, Radial)
        return self.spread.pattern.mask(self.spread.grid, self.keys)

    def _allowed(self, rows: Rows) -> Tensor:
        return self.static[rows.queries.tiles][None].to(self.device)

    @cached_property
    def mask_by_rank(self) -> TileMask:
        """The static mask for all queries and keys, packed rank by rank."""
        return TileMask(self._allowed(self.all_rows), self.all_rows.queries, self.all_keys)

    @cached_property
    def transfers(self) -> list[Transfer]:
        return transfers_for(torch.stack([self.static[tiles].any(0) for tiles in self.query_tiles]), self.key_owners)

    @cached_property
    def outgoing(self) -> list[tuple[tuple[int, ...], Tensor]]:
        """For each transfer that this rank sends, its readers and where its tokens lie here."""
        mine, sizes = self.key_tiles[self.rank], self.keys_of[self.rank].sizes
        return [
            (transfer.readers, positions_of(sizes, torch.searchsorted(mine, transfer.tiles)).to(self.device))
            for transfer in self.transfers
            if transfer.owner == self.rank
        ]

    @cached_property
    def incoming(self) -> list[Transfer]:
        return [transfer for transfer in self.transfers if self.rank in transfer.readers]

    @cached_property
    def masks(self) -> tuple[TileMask, TileMask, TileMask]:
        """This rank's static mask for its own keys, for the incoming ones, and for both in that order."""
        allowed, queries = self._allowed(self.own_rows), self.own_rows.queries
        mine, theirs = [self.key_tiles[self.rank]], [transfer.tiles for transfer in self.incoming]
        local, remote, both = (TileMask(allowed, queries, self._keys(keys)) for keys in (mine, theirs, mine + theirs))
        return local, remote, both
