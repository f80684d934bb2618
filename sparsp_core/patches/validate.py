"""What all validation shares: distances between results, where NaN is further than any, and failures as problems."""

import logging
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from sparsp_core.models.mismatch import cause
from sparsp_core.out_of_memory import is_out_of_memory
from sparsp_core.pool.model_requests import Problem

TOKENS = Problem("whole", "works across the video's tokens outside the attention function")
BRANCHES = Problem("together", "needs the branches of guidance in one batch")


def failure(kind: str, error: Exception) -> Problem:
    """Turns a worker's exception into a problem, which costs a layout and never the pool. Out of memory is raised."""
    if is_out_of_memory(error):
        raise error
    logging.info("A model, a patch or a VAE failed on a worker.", exc_info=error)
    return Problem(kind, f"failed on a worker ({cause(error)})")


def distance(got: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The largest relative error of any pair."""
    errors = [0.0]
    for a, b in zip(got, expected, strict=True):
        if a.shape != b.shape:
            return math.inf
        errors.append(float((a.float() - b.float()).norm() / b.float().norm().clamp(min=1e-30)))
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def is_exact(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.is_cpu


def across_sizes(x: Tensor) -> float:
    """How far apart rounding may put two results from kernels of different sizes."""
    return 2e-5 if is_exact(x) else 2e-2


def at_one_size(x: Tensor) -> float:
    """How far apart rounding may put two results of one kernel that is given the same values in the same places."""
    return max(torch.finfo(x.dtype).eps / 64, 1e-7)


def alike(got: Tensor, expected: Tensor) -> bool:
    return distance([got], [expected]) <= across_sizes(got)


def others_changed(x: Tensor, kept: Tensor | int, dim: int) -> Tensor:
    """A copy in which all but the `kept` indices along `dim` have their last dimension rotated."""
    index = torch.as_tensor(kept, device=x.device).reshape(-1)
    return x.roll(1, -1).index_copy_(dim, index, x.index_select(dim, index))
