"""Run as a module, because Triton reads TRITON_INTERPRET when it is imported."""

import torch

from sparsp_core.attention.mask import TileMask, plain


def check(kernel, device, dtype, tolerance):
    random = torch.Generator().manual_seed(0)
    q_sizes, k_sizes = torch.tensor([128, 75, 9]), torch.tensor([64, 128, 1, 70])
    for width, masks in ((128, 2), (64, 1)):
        q, k, v = (
            torch.randn(2, int(n.sum()), width, generator=random).to(device, dtype) for n in (q_sizes, k_sizes, k_sizes)
        )
        allowed = torch.rand(masks, 3, 4, generator=random) < 0.6
        allowed[0, 1] = False
        mask = TileMask(allowed.to(device), q_sizes, k_sizes)
        torch.testing.assert_close(kernel(q, k, v, mask), plain(q, k, v, mask), atol=tolerance, rtol=tolerance)


if __name__ == "__main__":
    from triton.runtime import interpreter

    from sparsp_core.attention.kernels.triton_kernel import fused

    def patch_tensor(tensor, *scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, *scope)
        tensor.__index__ = lambda self: self.handle.data.item()  # its own int() of an array fails from NumPy 2.4 on

    interpreter._patch_lang_tensor = patch_tensor

    check(fused, "cpu", torch.float32, 1e-5)
    check(fused, "cpu", torch.float16, 3e-3)
