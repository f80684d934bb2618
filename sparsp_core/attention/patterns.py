"""Attention patterns: which key tiles each query tile sees.

A static pattern knows that from the window's shape. A dynamic one decides for each head, from summaries of
the key tiles. Tensors are [heads, tokens or tiles, width].
"""

import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparsp_core.attention import radial
from sparsp_core.attention.partial import Partial
from sparsp_core.attention.tiles import Grid, Tiles, tile_means
from sparsp_core.transport.values import record


@record
@dataclass(frozen=True)
class Pattern:
    """Dense attention, and what the other patterns share. A query tile is a whole number of key tiles."""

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

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}


@record
@dataclass(frozen=True)
class Radial(Pattern):
    name: ClassVar[str] = "radial"
    decay: float
    sink: bool

    def tile_sizes(self, grid: Grid) -> tuple[int, int]:
        return radial.TILE, radial.TILE

    def mask(self, grid: Grid, keys: Tiles) -> Tensor:
        return radial.radial_mask(self.query_tiles(grid), keys, grid.area, self.decay, self.sink)


@dataclass(frozen=True, eq=False)
class Rows:
    """Some of a window's query tiles, by index, with their sizes and the sizes of all the key tiles."""

    tiles: Tensor
    sizes: Tensor
    key_sizes: Tensor


@dataclass(frozen=True)
class Dynamic(Pattern):
    def summarise(self, k: Tensor, v: Tensor, sizes: Tensor) -> Tensor:
        """What a rank must know of these key tiles to choose among them: [heads, tiles, some width]."""
        raise NotImplementedError

    def select(self, q: Tensor, rows: Rows, summaries: Tensor) -> tuple[Tensor, Partial | None]:
        """The mask [heads, query tiles, key tiles], and an estimate of what it leaves out, if the pattern has one."""
        raise NotImplementedError


def _likeness(x: Tensor, sizes: Tensor) -> Tensor:
    """Each tile's mean cosine similarity over all pairs of its tokens: the squared length of its mean direction."""
    return tile_means(torch.nn.functional.normalize(x.float(), dim=-1), sizes).square().sum(-1, keepdim=True)


@record
@dataclass(frozen=True)
class Sparge(Dynamic):
    """SpargeAttn: each query tile keeps its best-scoring share of key tiles. A tile of unlike tokens stays dense."""

    name: ClassVar[str] = "sparge"
    keep: float
    likeness: float

    def tile_sizes(self, grid: Grid) -> tuple[int, int]:
        return 128, 64

    def summarise(self, k: Tensor, v: Tensor, sizes: Tensor) -> Tensor:
        return torch.cat([tile_means(k, sizes), _likeness(k, sizes)], -1)

    def select(self, q: Tensor, rows: Rows, summaries: Tensor) -> tuple[Tensor, None]:
        scores = tile_means(q, rows.sizes) @ summaries[..., :-1].mT
        best = scores.topk(math.ceil(self.keep * scores.shape[-1])).indices
        mask = (_likeness(q, rows.sizes) < self.likeness) | (summaries[..., -1:] < self.likeness).mT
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

    def summarise(self, k: Tensor, v: Tensor, sizes: Tensor) -> Tensor:
        return torch.cat([tile_means(k, sizes), tile_means(v, sizes)], -1)

    def select(self, q: Tensor, rows: Rows, summaries: Tensor) -> tuple[Tensor, Partial]:
        k_means, v_means = summaries.chunk(2, -1)
        variance, centre = torch.var_mean(k_means, dim=1, correction=0, keepdim=True)
        q_means = tile_means(q, rows.sizes)
        scores = q_means @ (k_means - centre).mT
        beside = (rows.tiles[:, None] - torch.arange(len(rows.key_sizes))).abs() <= 1
        mask = (scores > self.tau * (q_means.square() @ variance.mT).sqrt()) | beside.to(q.device)
        scale = q.shape[-1] ** -0.5
        logits = (scores * scale + rows.key_sizes.to(scores).log()).masked_fill(mask, -math.inf)
        tile = torch.repeat_interleave(rows.sizes).to(q.device)
        # The kernel sees the keys as they are, so the centring is undone here and not applied there.
        weight = logits.logsumexp(-1)[:, tile] + (q.float() @ centre.mT)[..., 0] * scale
        return mask, Partial((logits.softmax(-1).nan_to_num(0) @ v_means).to(q.dtype)[:, tile], weight)


PATTERNS: dict[str, type[Pattern]] = {kind.name: kind for kind in (Radial, Sparge, Sol, Pattern)}
