"""Small problems on which a kernel must match the reference, on the user's own card, before it is used."""

import torch
from torch import Tensor

from sparsp_core.attention.autotune import TOLERANCE
from sparsp_core.attention.kernels.kitchen import KitchenSol
from sparsp_core.attention.kernels.portable import gathered
from sparsp_core.attention.mask import Kernel, Pooled, Shared, TileMask, attend, plain
from sparsp_core.attention.packing import Packing
from sparsp_core.attention.patterns import Rows, Sol

_INT8_TOLERANCE = 0.1  # of the output's norm. comfy-kitchen expects a cosine of 0.999, which is 0.045


def random_qkv(tokens: int, heads: int, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns random Q, K and V as [3, heads, tokens, width], laid out token by token like a model's.

    Runs of 128 tokens are alike, as neighbours in a video are, so that dynamic patterns choose as they do there.
    """
    generator, runs = torch.Generator(device).manual_seed(0), -(-tokens // 128)
    x = torch.empty(3, runs, 128, heads, width, device=device, dtype=dtype).normal_(0, 0.6, generator=generator)
    x += torch.empty_like(x[:, :, :1]).normal_(0, 0.8, generator=generator)
    return x.flatten(1, 2)[:, :tokens].transpose(1, 2)


def check_kernel(kernel: Kernel, device: torch.device, dtype: torch.dtype, width: int) -> None:
    """Checks a kernel on ragged, shuffled tiles and an empty row, with and without per-head masks and merging."""
    generator = torch.Generator().manual_seed(0)
    queries = Packing(torch.tensor([128, 75, 9]), device)
    keys = Packing(torch.tensor([64, 128, 1, 70]), device, torch.tensor([4, 0, 1, 3]))
    allowed = (torch.rand(2, 3, 5, generator=generator) < 0.6).to(device)
    allowed[0, 1] = False
    q, k, v = random_qkv(keys.tokens, 2, width, device, dtype)
    q = q[:, : queries.tokens]
    out, lse, centre = (
        torch.randn(2, *shape, generator=generator).to(device) for shape in ((3, width), (3,), (1, width))
    )
    merging = TileMask(allowed, queries, keys, Pooled(out, lse + 4, centre)), attend(q, v[:, :50], k[:, :50])
    for mask, prior in (merging, (TileMask(allowed[:1], queries, keys), None)):
        got, expected = kernel(q, k, v, mask, prior), plain(q, k, v, mask, prior)
        torch.testing.assert_close(got, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def check_sol(kitchen: KitchenSol, device: torch.device, dtype: torch.dtype, width: int) -> None:
    """Checks comfy-kitchen's kernel against the portable one: for all or some queries, on even or uneven tiles."""
    pattern = Sol(1.0)
    even, uneven = torch.tensor([64] * 23 + [40]), torch.tensor([64] * 17 + [40] + [16, 48, 8] * 2)
    for sizes, tiles, count in ((even, range(24), 0), (even, range(9, 20), 70), (uneven, range(5, 18), 70)):
        keys, asking = Packing(sizes, device), torch.tensor(tiles)
        queries = Packing(sizes[asking], device, asking)
        q, k, v = random_qkv(keys.tokens + count, 2, width, device, dtype)
        shared = Shared(k[:, -count:], v[:, -count:], torch.linspace(-3, 3, count, device=device)) if count else None
        q, k, v = q[:, : queries.tokens], k[:, : keys.tokens], v[:, : keys.tokens]
        allowed, pooled = pattern.select(q, Rows(queries, sizes), pattern.summarise(k, v, keys))
        prior = shared and attend(q, shared.k, shared.v, shared.bias)
        expected = gathered(q, k, v, TileMask(allowed, queries, keys, pooled), prior).out.float()
        error = (kitchen(q, k, v, queries, keys, pattern.tau, shared) - expected).norm() / expected.norm()
        if not error < _INT8_TOLERANCE:
            raise AssertionError(f"an error of {error:.3f}")
