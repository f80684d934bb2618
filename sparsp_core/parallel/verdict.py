"""Never slower for asking: whether a job should use its sparse pattern on these workers, and if not, why."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from sparsp_core.attention.race import Timing
from sparsp_core.attention.settings import Attention
from sparsp_core.attention.tiles import Grid
from sparsp_core.pool.pool import Pool
from sparsp_core.worker.kernel_service import Finding, TimePattern

CLEAR_LOSS = 1.1  # sparse time over dense time; a smaller difference may be noise


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """`kernels` and `timings` are by worker; CPU workers are not timed. There is a `note` only if it says `dense`."""

    kernels: dict[int, str] = field(default_factory=dict)
    dense: bool = False
    note: str | None = None
    timings: dict[int, Timing] = field(default_factory=dict)


def _advice(finding: Finding, dtype: torch.dtype) -> str:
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


def judge(
    pool: Pool, workers: Sequence[int], attention: Attention, grid: Grid, heads: int, width: int, dtype: torch.dtype
) -> Verdict:
    """One round trip, and none for the dense pattern. `grid` is the job's longest window.

    The whole job goes dense if one card clearly loses, because the video must not depend on which card had which part.
    """
    pattern = attention.pattern
    if pattern.name == "dense":
        return Verdict()
    findings = dict(zip(workers, pool.call(workers, TimePattern(pattern, grid, heads, width, dtype)), strict=True))
    kernels = {worker: finding.kernel for worker, finding in findings.items()}
    timings = {worker: finding.timing for worker, finding in findings.items() if finding.timing}
    worst = max(timings, key=lambda worker: timings[worker].ratio, default=None)
    if worst is None or timings[worst].ratio <= CLEAR_LOSS:
        return Verdict(kernels=kernels, timings=timings)
    note = (
        f"This job uses dense attention, which is exact, because {pattern.name} would be slower. On "
        f"{pool.devices[worst].name}, at {grid.tokens:,} tokens, it took {timings[worst].ratio:.1f} times as long as "
        f"dense attention ({findings[worst].dense}), with the {kernels[worst]} kernel. "
    )
    return Verdict(kernels=kernels, dense=True, note=note + _advice(findings[worst], dtype), timings=timings)
