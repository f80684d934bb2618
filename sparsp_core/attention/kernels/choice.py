"""Each worker picks its block-sparse kernel on its own device: the fastest one that is right there."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from sparsp_core.attention.kernels.portable import gathered
from sparsp_core.attention.mask import Kernel, TileMask, plain
from sparsp_core.attention.partial import Partial
from sparsp_core.timing import best_time

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Choice:
    name: str
    kernel: Kernel
    reason: str


def _problem(
    device: torch.device, dtype: torch.dtype, width: int, heads: int, tiles: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, TileMask]:
    """Random attention with ragged tiles, a mask for each head and an empty row."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.tensor([128] * tiles + [75, 9])
    allowed = torch.rand(heads, len(sizes), len(sizes), generator=generator) < 0.4
    allowed[0, 1] = False
    q, k, v = torch.randn(3, heads, int(sizes.sum()), width, generator=generator).to(device, dtype)
    return q, k, v, TileMask(allowed.to(device), sizes, sizes)


def fastest_correct(candidates: Mapping[str, Kernel], device: torch.device, dtype: torch.dtype, width: int) -> Choice:
    small = _problem(device, dtype, width, heads=2, tiles=3)
    expected = plain(*small)
    seconds, verdicts = {}, []
    for name, kernel in candidates.items():
        try:
            torch.testing.assert_close(kernel(*small), expected, atol=_TOLERANCE[dtype], rtol=_TOLERANCE[dtype])
            large = _problem(device, dtype, width, heads=8, tiles=64) if device.type == "cuda" else small
            seconds[name] = best_time(functools.partial(kernel, *large), device)
            verdicts.append(f"{name} is right and took {1000 * seconds[name]:.1f} ms")
        except AssertionError:
            verdicts.append(f"{name} gives wrong results")
        except Exception as error:  # Triton can fail in many ways on a machine that lacks its compiler
            verdicts.append(f"{name} does not run ({type(error).__name__}: {str(error)[:200]})")
    if not seconds:
        raise RuntimeError(f"No sparse attention kernel works here: {'; '.join(verdicts)}. Use the dense pattern.")
    name = min(seconds, key=seconds.__getitem__)
    return Choice(name, candidates[name], "; ".join(verdicts))


def _triton(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: TileMask) -> Partial:
    from sparsp_core.attention.kernels.triton_kernel import fused

    return fused(q, k, v, mask)


@functools.cache
def choose(device: torch.device, dtype: torch.dtype, width: int) -> Choice:
    candidates: dict[str, Kernel] = {"portable": gathered}
    if device.type == "cuda" and dtype != torch.float32:
        candidates["triton"] = _triton
    choice = fastest_correct(candidates, device, dtype, width)
    logging.info("Sparse attention uses the %s kernel: %s.", choice.name, choice.reason)
    return choice
