"""Attention patterns: which key tiles each query tile sees.

A static pattern knows that from the window's shape. A dynamic one decides for each head, from summaries of
the key tiles. Tensors are [heads, tokens or tiles, width].
"""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparsp_core.attention.mask import Pooled
from sparsp_core.attention.packing import Packing
from sparsp_core.attention.tiles import Grid, Tiles, starts_of
from sparsp_core.transport.values import record


@record
@dataclass(frozen=True)
class Pattern:
    """The dense pattern, and the base class of the sparse ones. A query tile is a whole number of key tiles."""

    name: ClassVar[str] = "dense"

    def tile_sizes(self, grid: Grid) -> tuple[int, int]:
        """Tokens in a query tile and in a key tile. Dense tiles only set how finely ranks can share the work."""
        return (size := math.ceil(grid.tokens / 512)), size

    def order(self, grid: Grid) -> Tensor:
        return torch.arange(grid.tokens)

    def query_tiles(self, grid: Grid) -> Tiles:
        return Tiles.cut(self.order(grid), self.tile_sizes(grid)[0])

    def key_tiles(self, grid: Grid) -> Tiles:
        return Tiles.cut(self.order(grid), self.tile_sizes(grid)[1])

    def density(self, grid: Grid) -> float:
        """The share of the pairs of tiles that are attended exactly. A dynamic pattern gives what it expects."""
        return 1.0

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}


@record
@dataclass(frozen=True)
class Radial(Pattern):
    """Radial Attention: a static mask whose reach in space shrinks with the distance in time."""

    name: ClassVar[str] = "radial"
    decay: float
    sink: bool

    def tile_sizes(self, grid: Grid) -> tuple[int, int]:
        return TILE, TILE

    def mask(self, grid: Grid, keys: Tiles) -> Tensor:
        return radial_mask(self.query_tiles(grid), keys, grid.area, self.decay, self.sink)

    def density(self, grid: Grid) -> float:
        return float(self.mask(grid, self.key_tiles(grid)).float().mean())


@dataclass(frozen=True, eq=False)
class Rows:
    """Some of a window's query tiles, and the sizes of all its key tiles."""

    queries: Packing
    key_sizes: Tensor

    @cached_property
    def beside(self) -> Tensor:
        """For each query tile and key tile, whether the two are the same tile or neighbours in the order."""
        return ((self.queries.tiles[:, None] - torch.arange(len(self.key_sizes))).abs() <= 1).to(self.queries.device)

    @cached_property
    def log_sizes(self) -> Tensor:
        return self.key_sizes.float().log().to(self.queries.device)


@dataclass(frozen=True)
class Dynamic(Pattern):
    """A pattern that chooses its mask in each call, from summaries of the key tiles."""

    def summarise(self, k: Tensor, v: Tensor, keys: Packing) -> Tensor:
        """Returns what a rank must know of these key tiles to choose among them: [heads, tiles, some width]."""
        raise NotImplementedError

    def select(self, q: Tensor, rows: Rows, summaries: Tensor) -> tuple[Tensor, Pooled | None]:
        """Returns the mask [heads, query tiles, key tiles], and an estimate of what it leaves out, if any."""
        raise NotImplementedError


def _likeness(x: Tensor, tiles: Packing) -> Tensor:
    """Each tile's mean cosine similarity over all pairs of its tokens: the squared length of its mean direction."""
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).clamp_(min=1e-12)
    return tiles.means(torch.div(x, lengths, out=torch.empty_like(x))).square().sum(-1, keepdim=True)


@record
@dataclass(frozen=True)
class Sparge(Dynamic):
    """SpargeAttn: each query tile keeps its best-scoring share of key tiles. A tile of unlike tokens stays dense."""

    name: ClassVar[str] = "sparge"
    keep: float
    likeness: float

    def tile_sizes(self, grid: Grid) -> tuple[int, int]:
        return 128, 64

    def density(self, grid: Grid) -> float:
        return self.keep

    def summarise(self, k: Tensor, v: Tensor, keys: Packing) -> Tensor:
        return torch.cat([keys.means(k), _likeness(k, keys)], -1)

    def select(self, q: Tensor, rows: Rows, summaries: Tensor) -> tuple[Tensor, None]:
        scores = rows.queries.means(q) @ summaries[..., :-1].mT
        best = scores.topk(math.ceil(self.keep * scores.shape[-1]), sorted=False).indices
        mask = (_likeness(q, rows.queries) < self.likeness) | (summaries[..., -1:] < self.likeness).mT
        return mask.scatter_(-1, best, True), None


@record
@dataclass(frozen=True)
class Sol(Dynamic):
    """Sol-Attn: tiles that score over `tau` deviations are exact, and each other tile counts as one pooled token."""

    name: ClassVar[str] = "sol"
    tau: float

    def tile_sizes(self, grid: Grid) -> tuple[int, int]:
        return 64, 64

    def order(self, grid: Grid) -> Tensor:
        return grid.morton_order()

    def density(self, grid: Grid) -> float:
        return math.erfc(self.tau / 2**0.5) / 2  # a normal distribution's tail; Sol-Attn reports 0.15 at a tau of 1

    def summarise(self, k: Tensor, v: Tensor, keys: Packing) -> Tensor:
        return torch.cat([keys.means(k), keys.means(v)], -1)

    def select(self, q: Tensor, rows: Rows, summaries: Tensor) -> tuple[Tensor, Pooled]:
        k_means, v_means = summaries.chunk(2, -1)
        variance, centre = torch.var_mean(k_means, dim=1, correction=0, keepdim=True)
        q_means = rows.queries.means(q)
        scores = q_means @ (k_means - centre).mT
        mask = (scores > self.tau * (q_means.square() @ variance.mT).sqrt()).logical_or_(rows.beside)
        # A softmax in place, since the scores of all heads are large. A row may have no tile left to pool.
        logits = scores.mul_(q.shape[-1] ** -0.5).add_(rows.log_sizes).masked_fill_(mask, -math.inf)
        peak = logits.amax(-1, keepdim=True).clamp_(min=-1e30)
        weights = logits.sub_(peak).exp_()
        mass = weights.sum(-1, keepdim=True)
        return mask, Pooled(weights @ v_means / mass.clamp(min=1), (peak + mass.log())[..., 0], centre)


PATTERNS: dict[str, type[Pattern]] = {kind.name: kind for kind in (Radial, Sparge, Sol, Pattern)}

TILE = 128


def _pieces(tiles: Tiles, area: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Cuts raster tiles where latents end. Returns each piece's tile, latent, first position and end position."""
    tile, latent = tiles.per_token(torch.arange(len(tiles))), tiles.tokens // area
    _, sizes = (tile * (int(latent.max()) + 1) + latent).unique_consecutive(return_counts=True)
    first = starts_of(sizes)
    start = tiles.tokens[first] % area
    return tile[first], latent[first], start, start + sizes


def _reach(distance: int, area: int, decay: float) -> int:
    """How far apart two positions may be in latents this far apart, or -1 if those latents are skipped."""
    if distance <= 1:
        return area
    radius = 2.0 ** (area.bit_length() - distance.bit_length())
    if radius < TILE and distance % int(TILE / radius):
        return -1
    return int(max(TILE, decay * radius))


def radial_mask(queries: Tiles, keys: Tiles, area: int, decay: float, sink: bool) -> Tensor:
    """Returns Radial Attention's mask, [query tiles, key tiles]. With `sink`, every query sees the first latent.

    A pair of tiles is judged once for each pair of latents that it overlaps, and kept if any passes: of the
    key columns with any allowed entry, over 60% must have over a third of a tile's. The counts have a closed
    form, so no matrix of tokens is built.
    """
    q_tile, q_latent, q_start, q_end = (column[:, None] for column in _pieces(queries, area))
    k_tile, k_latent, k_start, k_end = _pieces(keys, area)
    distance = (q_latent - k_latent).abs()
    reach = torch.tensor([_reach(d, area, decay) for d in range(int(distance.max()) + 1)])[distance]
    if sink:
        reach[:, k_latent == 0] = area
    # A third of 128 is the published bar. Small pictures and the ragged last tile could never reach it.
    bar = queries.sizes[q_tile].clamp(max=area) // 3

    def columns_with_more_than(count: Tensor) -> Tensor:
        low, high = (q_start - reach + count).maximum(k_start), (q_end + reach - count).minimum(k_end)
        return (high - low).clamp(min=0) * ((q_end - q_start).minimum(2 * reach + 1) > count)

    passes = 5 * columns_with_more_than(bar) > 3 * columns_with_more_than(torch.tensor(0))
    rows, columns = passes.nonzero().T
    mask = torch.eye(len(queries), len(keys), dtype=torch.bool)
    mask[q_tile[rows, 0], k_tile[columns]] = True
    return mask
