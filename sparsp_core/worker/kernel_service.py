"""The requests about a worker's attention kernels."""

from dataclasses import dataclass

import torch

from sparsp_core.attention.kernels.choice import choose
from sparsp_core.pool.protocol import Request, serves


@dataclass(frozen=True)
class ChooseKernel(Request[tuple[str, str]]):
    """The name of the sparse kernel for heads of this width, and why it was chosen."""

    dtype: torch.dtype
    width: int


class KernelService:
    device: torch.device

    @serves(ChooseKernel)
    def choose_kernel(self, request: ChooseKernel) -> tuple[str, str]:
        choice = choose(self.device, request.dtype, request.width)
        return choice.name, choice.reason
