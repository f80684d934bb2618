"""Attention on a card. These need only torch."""

import pytest
import torch

from sparsp_core.attention.kernels.choice import choose
from sparsp_core.attention.kernels.portable import gathered
from tests.core import triton_cases

pytestmark = pytest.mark.gpu
HALVES = [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), *HALVES])
def test_the_portable_kernel(dtype, tolerance):
    triton_cases.check(gathered, "cuda", dtype, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), HALVES)
def test_the_triton_kernel(dtype, tolerance):
    triton_cases.check(
        pytest.importorskip("sparsp_core.attention.kernels.triton_kernel").fused, "cuda", dtype, tolerance
    )
    assert "triton is right" in choose(torch.device("cuda"), dtype, 128).reason
