"""Masks and placement."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsp_core.attention import placement
from sparsp_core.attention.patterns import Radial, Sol
from sparsp_core.attention.routing import transfers_for
from sparsp_core.attention.settings import AttentionDefaults, AttentionSettings
from sparsp_core.attention.tiles import Grid
from tests.core import definitions

seeds = st.integers(0, 10**6)


def generator(seed):
    return torch.Generator().manual_seed(seed)


@settings(max_examples=15)
@given(st.integers(1, 9), st.integers(1, 20), st.integers(1, 30), st.sampled_from([0.2, 0.95]), st.booleans())
def test_the_radial_mask_equals_its_definition(latents, height, width, decay, sink):
    grid, pattern = Grid(latents, height, width), Radial(decay, sink)
    tiles = torch.arange(grid.tokens).split(128)
    assert torch.equal(
        pattern.mask(grid, pattern.key_tiles(grid)), definitions.radial(tiles, tiles, grid.area, decay, sink)
    )


@pytest.mark.parametrize(
    ("grid", "density", "ranks", "most"),
    [
        ((21, 30, 52), 0.34, 4, 0.82),
        ((21, 30, 52), 0.34, 8, 0.74),
        ((21, 45, 80), 0.26, 4, 0.78),
        ((21, 45, 80), 0.26, 8, 0.69),
    ],
)
def test_radial_placement_saves_traffic_in_balance(grid, density, ranks, most):
    grid, pattern = Grid(*grid), Radial(0.2, True)
    tiles, owners = pattern.query_tiles(grid), torch.tensor(placement.owners_for(pattern, grid, (1.0,) * ranks))
    mask, sizes = pattern.mask(grid, tiles), tiles.sizes.float()
    assert float(mask.float().mean()) == pytest.approx(density, abs=0.005)
    fetched = sum(sizes[mask[owners == rank].any(0) & (owners != rank)].sum() for rank in range(ranks))
    assert fetched / ((ranks - 1) * grid.tokens) <= most
    for load in (sizes, sizes * (mask.float() @ sizes)):
        assert max(load[owners == rank].sum() for rank in range(ranks)) <= 1.06 * load.sum() / ranks


@settings(max_examples=25)
@given(
    seeds,
    st.integers(1, 90),
    st.lists(st.sampled_from([0.5, 1.0]), min_size=1, max_size=6),
    st.sampled_from([0, 0.05, 0.6]),
)
def test_random_masks_are_placed_by_speed_and_routed_exactly(seed, tiles, speeds, density):
    needs = torch.rand(tiles, tiles, generator=generator(seed)) < density
    owners = torch.tensor(
        placement.place(needs, torch.full((tiles,), 64), torch.rand(tiles, 3, generator=generator(seed)), speeds)
    )
    for rank, speed in enumerate(speeds):
        assert (owners == rank).sum() <= 1.15 * tiles * speed / sum(speeds) + 2
    wanted = torch.stack([needs[owners == rank].any(0) for rank in range(len(speeds))])
    sent = [
        (transfer.owner, reader, int(tile))
        for transfer in transfers_for(wanted, owners)
        for reader in transfer.readers
        for tile in transfer.tiles
    ]
    assert sorted(sent) == sorted((int(owners[t]), r, t) for r, t in wanted.nonzero().tolist() if owners[t] != r)


def test_demand_brings_tiles_that_attend_to_each_other_together():
    grid, group = Grid(4, 32, 32), torch.arange(64) % 2
    owners = torch.tensor(placement.owners_by_demand(Sol(1.0), grid, (1.0, 1.0), (group[:, None] == group).float()))
    assert torch.equal(owners, group) or torch.equal(owners, 1 - group)


@pytest.mark.parametrize(("steps", "dense"), [(50, 12), (4, 1), (25, 6)])
def test_the_share_of_dense_steps_is_rounded_up(steps, dense):
    assert AttentionSettings(pattern="radial").resolve(AttentionDefaults()).dense_count(steps) == dense


@pytest.mark.parametrize(
    ("pattern", "density", "dynamic"), [("radial", 0.34, False), ("sparge", 0.5, True), ("sol", 0.16, True)]
)
def test_the_planner_is_told_what_sizes_the_groups_of_heads(pattern, density, dynamic):
    sparsity = (
        AttentionSettings(pattern=pattern).resolve(AttentionDefaults(radial_sink=True)).sparsity(Grid(21, 30, 52), 4)
    )
    assert (round(sparsity.density, 2), sparsity.dynamic) == (density, dynamic)
