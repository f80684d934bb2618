"""Dependency-aware placement: which rank owns each query tile, and so its keys and values too."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sparsp_core.attention.patterns import Dynamic, Pattern, Radial
from sparsp_core.attention.tiles import Grid, Tiles, tile_means

BALANCE = 1.06
# A key tile that c of a rank's query tiles need costs 1 - softness^c. At 0 that is the true traffic, which
# no single move changes while two tiles still need the key; a soft count shows the search the way there.
_SOFTNESS = (0.8, 0.6, 0.3, 0.0)


def _cut(order: Tensor, weights: Tensor, shares: Tensor) -> Tensor:
    """Deals the tiles out in this order, so that each rank gets its share of their weight."""
    middles = (weights[order].cumsum(0) - weights[order] / 2) / weights.sum()
    owners = torch.empty_like(order)
    owners[order] = torch.bucketize(middles, shares.cumsum(0)[:-1] / shares.sum())
    return owners


def _starts(centres: Tensor, weights: Tensor, shares: Tensor) -> Iterator[Tensor]:
    """Yields the first placements to refine: spans of time, each cut into strips of the picture."""
    for spans in (n for n in (1, 2, 3, len(shares)) if n <= len(shares)):
        groups = torch.arange(len(shares)).tensor_split(spans)
        span = _cut(centres[:, 0].argsort(stable=True), weights, torch.stack([shares[g].sum() for g in groups]))
        owners = torch.empty_like(span)
        for index, group in enumerate(groups):
            inside = span == index
            owners[inside] = group[_cut(centres[inside, 1].argsort(stable=True), weights[inside], shares[group])]
        yield owners


def traffic(needs: Tensor, sizes: Tensor, owners: Tensor, ranks: int) -> float:
    """Key tokens that the ranks receive, as a share of what a dense ring would send."""
    mine = torch.nn.functional.one_hot(owners, ranks).T.float()
    fetched = (mine @ needs.float() > 0) * (1 - mine)
    return float((fetched @ sizes.float()).sum() / (max(1, ranks - 1) * sizes.sum()))


class _Search:
    """Moves tiles between ranks, one at a time, to lower traffic while work and tokens stay in balance."""

    def __init__(self, needs: Tensor, sizes: Tensor, shares: Tensor) -> None:
        self.needs = (needs | torch.eye(len(sizes), dtype=torch.bool)).float()
        self.sizes, self.shares = sizes / sizes.float().mean(), shares
        loads = torch.stack([self.sizes * (needs.float() @ self.sizes + 1e-6), self.sizes], 1)
        self.loads = loads / loads.sum(0)  # [tiles, 2]: shares of the work and of the tokens

    def strain(self, held: Tensor, shares: Tensor) -> Tensor:
        """What a rank's load costs: a little when uneven, and more than any traffic when near the limit."""
        over = held / shares[..., None] - 1
        return (len(self.sizes) * (0.2 * over.square() + 200 * (over - 0.7 * (BALANCE - 1)).relu().square())).sum(-1)

    def held(self, owners: Tensor) -> Tensor:
        return torch.zeros(len(self.shares), 2).index_add_(0, owners, self.loads)

    def refine(self, owners: Tensor, softness: float) -> None:
        tiles = torch.arange(len(owners))
        cover = torch.zeros(len(self.shares), len(owners)).index_add_(0, owners, self.needs)

        def margins(rank: int) -> tuple[Tensor, Tensor]:
            prices = torch.stack([softness ** cover[rank], softness ** (cover[rank] - 1).relu()]) * self.sizes
            taking, giving = (1 - softness) * prices @ self.needs.T
            return taking, giving

        taking, giving = (torch.stack(side, 1) for side in zip(*map(margins, range(len(cover))), strict=True))
        for _ in range(len(owners)):
            held = self.held(owners)
            now = self.strain(held, self.shares)
            relief = now[owners] - self.strain(held[owners] - self.loads, self.shares[owners]) + giving[tiles, owners]
            change = taking + self.strain(held + self.loads[:, None], self.shares) - now - relief[:, None]
            change[tiles, owners] = 0
            tile, rank = divmod(int(change.argmin()), len(cover))
            if change[tile, rank] > -1e-3:
                return
            former, owners[tile] = int(owners[tile]), rank
            cover[former] -= self.needs[tile]
            cover[rank] += self.needs[tile]
            for changed in (former, rank):
                taking[:, changed], giving[:, changed] = margins(changed)

    def cost(self, owners: Tensor) -> tuple[float, float]:
        worst = float((self.held(owners) / self.shares[:, None]).max())
        return max(BALANCE, worst), traffic(self.needs, self.sizes, owners, len(self.shares)) + 0.1 * worst


def place(needs: Tensor, sizes: Tensor, centres: Tensor, speeds: Sequence[float]) -> tuple[int, ...]:
    """Returns each tile's rank. `needs[i, j]` says that i attends to j; `centres` has their mean latent and row."""
    shares = torch.tensor(speeds, dtype=torch.float32) / sum(speeds)
    search = _Search(needs, sizes, shares)
    found = []
    for owners in _starts(centres, search.loads.sum(1), shares):
        for softness in _SOFTNESS:
            search.refine(owners, softness)
        found.append(owners)
    return tuple(min(found, key=search.cost).tolist())


def _centres(grid: Grid, tiles: Tiles) -> Tensor:
    return tile_means(grid.coordinates()[None, tiles.tokens].float(), tiles.sizes)[0]


@functools.lru_cache(maxsize=64)
def owners_for(pattern: Pattern, grid: Grid, speeds: tuple[float, ...]) -> tuple[int, ...]:
    """Returns each query tile's rank: from the mask, or by locality while a dynamic pattern's demand is unknown."""
    tiles = pattern.query_tiles(grid)
    if len(speeds) > 1 and isinstance(pattern, Radial):
        return place(pattern.mask(grid, tiles), tiles.sizes, _centres(grid, tiles), speeds)
    return tuple(_cut(torch.arange(len(tiles)), tiles.sizes.float(), torch.tensor(speeds).float()).tolist())


def owners_by_demand(pattern: Dynamic, grid: Grid, speeds: tuple[float, ...], demand: Tensor) -> tuple[int, ...]:
    """Returns each tile's rank from `demand[i, j]`, the share of heads and layers in which tile i chose from tile j."""
    tiles, needs = pattern.query_tiles(grid), demand >= 0.5
    links = demand + demand.T + 1e-3
    # Tiles that attend to each other lie close together on the Laplacian's first eigenvectors, wherever they are.
    by_links = torch.linalg.eigh(links.sum(1).diag() - links).eigenvectors[
        :, torch.tensor([1, 2]).clamp(max=len(links) - 1)
    ]
    found = [place(needs, tiles.sizes, centres, speeds) for centres in (_centres(grid, tiles), by_links)]
    return min(found, key=lambda owners: traffic(needs, tiles.sizes, torch.tensor(owners), len(speeds)))
