"""Run as a module, because Triton reads TRITON_INTERPRET when it is imported."""

import functools

import torch

from sparsp_core.attention.kernels.checks import check_kernel, random_qkv
from sparsp_core.attention.kernels.shapes import SHAPES
from sparsp_core.attention.mask import Partial, TileMask, plain
from sparsp_core.attention.packing import Packing


def check_extremes(kernel, device, dtype, tolerance):
    """More key tiles than are listed in one go, unset keys that no row allows, and a prior that saw nothing."""
    queries, keys = Packing(torch.tensor([20, 3]), device), Packing(torch.full((600,), 2), device)
    allowed = (torch.rand(2, 2, 600, generator=torch.Generator().manual_seed(0)) < 0.02).to(device)
    allowed[1, 0] = False
    q, k, v = random_qkv(1200, 2, 64, device, dtype).contiguous()
    q, mask = 8 * q[:, :23], TileMask(allowed, queries, keys)
    expected, unread = plain(q, k, v, mask), ~allowed.any(1).repeat_interleave(2, 1)
    k[unread] = v[unread] = torch.nan
    torch.testing.assert_close(kernel(q, k, v, mask, Partial.nothing(q)), expected, atol=tolerance, rtol=tolerance)


if __name__ == "__main__":
    from triton.runtime import interpreter

    from sparsp_core.attention.kernels.triton_kernel import fused

    def patch_tensor(tensor, *scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, *scope)
        tensor.__index__ = lambda self: self.handle.data.item()  # its own int() of an array fails from NumPy 2.4 on

    interpreter._patch_lang_tensor = patch_tensor

    cpu = torch.device("cpu")
    for shape in {shape[:2]: shape for shape in SHAPES}.values():  # warps and stages mean nothing here
        check_kernel(functools.partial(fused, shape), cpu, torch.float32, 64)
    check_kernel(functools.partial(fused, SHAPES[1]), cpu, torch.float16, 128)
    check_extremes(functools.partial(fused, SHAPES[-1]), cpu, torch.float32, 1e-4)
