"""The fallback to dense attention: times a job's sparse pattern on the workers, and says why if it is slower."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from sparsp_core.attention.autotune import Timing
from sparsp_core.attention.settings import Attention
from sparsp_core.attention.tiles import Grid
from sparsp_core.pool.pool import Pool
from sparsp_core.pool.requests import KernelTiming, TimePattern

CLEAR_LOSS = 1.1  # sparse time over dense time; a smaller difference may be noise


@dataclass(frozen=True, kw_only=True)
class PatternTimings:
    """A sparse pattern's kernel and timing by worker, with a `note` only if `dense` wins. CPUs are not timed."""

    kernels: dict[int, str] = field(default_factory=dict)
    dense: bool = False
    note: str | None = None
    timings: dict[int, Timing] = field(default_factory=dict)


def _advice(finding: KernelTiming, dtype: torch.dtype) -> str:
    if not finding.missing:
        return "Sparse attention pays on larger or longer windows, and with sparser settings."
    if dtype == torch.float32:
        return "The fast kernels do not take fp32. Run the model in fp16 or bf16."
    package = "triton-windows" if sys.platform == "win32" else "triton"
    fixes = {
        "comfy-kitchen": "update ComfyUI and use a PyTorch built for CUDA 13 or newer",
        "triton": f"install the {package} package that matches your PyTorch into ComfyUI's Python",
    }
    causes = "; ".join(finding.missing.values())
    return f"On that card, {causes}. For a fast kernel, {', or '.join(fixes[name] for name in finding.missing)}."


def time_pattern(
    pool: Pool, workers: Sequence[int], attention: Attention, grid: Grid, heads: int, width: int, dtype: torch.dtype
) -> PatternTimings:
    """Times the pattern against dense attention at `grid`, the job's longest window, in at most one round trip.

    The whole job goes dense if one card clearly loses, because the video must not depend on which card had which part.
    """
    pattern = attention.pattern
    if pattern.name == "dense":
        return PatternTimings()
    findings = dict(zip(workers, pool.call(workers, TimePattern(pattern, grid, heads, width, dtype)), strict=True))
    kernels = {worker: finding.kernel for worker, finding in findings.items()}
    timings = {worker: finding.timing for worker, finding in findings.items() if finding.timing}
    worst = max(timings, key=lambda worker: timings[worker].ratio, default=None)
    if worst is None or timings[worst].ratio <= CLEAR_LOSS:
        return PatternTimings(kernels=kernels, timings=timings)
    note = (
        f"This job uses dense attention, which is exact, because {pattern.name} would be slower. On "
        f"{pool.devices[worst].name}, at {grid.tokens:,} tokens, it took {timings[worst].ratio:.1f} times as long as "
        f"dense attention ({findings[worst].dense}), with the {kernels[worst]} kernel. "
    )
    return PatternTimings(kernels=kernels, dense=True, note=note + _advice(findings[worst], dtype), timings=timings)
