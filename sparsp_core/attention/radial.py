"""The static mask of Radial Attention: the farther apart two latents are, the narrower the band between them."""

import torch
from torch import Tensor

from sparsp_core.attention.tiles import Tiles, starts_of

TILE = 128


def _pieces(tiles: Tiles, area: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Cut raster tiles where latents end. Gives each piece's tile, latent, first position and end position."""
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
    """[query tiles, key tiles]. With `sink`, every query sees the first latent.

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
