"""The requests about a worker's attention kernels."""

from dataclasses import dataclass

import torch

from sparsp_core.attention.exchanges.call import Dense, sdpa
from sparsp_core.attention.kernels import choice
from sparsp_core.attention.kernels.dense import choose_operator
from sparsp_core.attention.patterns import Pattern, Radial, Sol
from sparsp_core.attention.race import Timing, race
from sparsp_core.attention.tiles import Grid
from sparsp_core.pool.protocol import Request, serves
from sparsp_core.transport.values import record


@dataclass(frozen=True)
class ChooseKernel(Request[tuple[str, str]]):
    """The name of the sparse kernel for heads of this width, and what was found of every kernel."""

    dtype: torch.dtype
    width: int


@record
@dataclass(frozen=True)
class Finding:
    """`missing` says why each faster kernel is not in use. There is no `timing` on a CPU or on a full card."""

    kernel: str
    missing: dict[str, str]
    dense: str
    timing: Timing | None


@dataclass(frozen=True)
class TimePattern(Request[Finding]):
    """The pattern's kernel, and its whole call timed against dense attention on a window of this size."""

    pattern: Pattern
    grid: Grid
    heads: int
    width: int
    dtype: torch.dtype


class KernelService:
    device: torch.device

    def dense_attention(self) -> Dense:
        """What a job on this worker would use in place of a sparse pattern."""
        return sdpa

    def dense_name(self) -> str:
        """Tells one `dense_attention` from another, for the user and for the timings on disk."""
        return "SDPA"

    @serves(ChooseKernel)
    def choose_kernel(self, request: ChooseKernel) -> tuple[str, str]:
        heads = self.device, request.dtype, request.width
        chosen = choice.choose(*heads, Radial(0.2, True))
        if self.device.type != "cuda":
            return chosen.name, chosen.reason
        sol = choice.for_sol(*heads)
        return chosen.name, (
            f"{chosen.reason}. For sol, {sol if isinstance(sol, str) else sol.reason}. "
            f"For dense parts, {choose_operator(*heads)[1]}"
        )

    @serves(TimePattern)
    def time_pattern(self, request: TimePattern) -> Finding:
        pattern, heads = request.pattern, (self.device, request.dtype, request.width)
        chosen, missing = choice.choose(*heads, pattern), {}
        if self.device.type != "cuda":
            return Finding(chosen.name, {}, self.dense_name(), None)
        if isinstance(pattern, Sol) and isinstance(why := choice.for_sol(*heads), str):
            missing["comfy-kitchen"] = why
        if chosen.without_triton:
            missing["triton"] = chosen.without_triton
        dense = self.dense_attention(), self.dense_name()
        timing = race(pattern, request.grid, request.heads, request.width, request.dtype, self.device, chosen, *dense)
        return Finding(chosen.name, missing, self.dense_name(), timing)
