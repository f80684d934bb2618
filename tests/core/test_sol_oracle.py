"""The plain definition of sol, which the fast path is held to, against comfy-kitchen's eager version."""

import pytest
import torch

from sparsp_core.attention.patterns import Sol
from tests.core import definitions
from tests.core.test_exchange import tensors


@pytest.mark.newer
@pytest.mark.parametrize("grid", [(4, 16, 16), (5, 11, 13)])
def test_sol_equals_comfy_kitchens(grid):
    eager = pytest.importorskip("comfy_kitchen.backends.eager.sol_attn", reason="needs a newer ComfyUI's comfy-kitchen")
    order = definitions.morton(grid)
    qkv = tensors(2, len(order)).repeat(1, 1, 1, 8) / 2
    expected = eager.sol_attn(*(x[:, order].transpose(0, 1)[None] for x in qkv), tau=1.0)[0].transpose(0, 1)
    torch.testing.assert_close(definitions.attention(Sol(1.0), grid, *qkv)[:, order], expected, atol=1e-4, rtol=1e-4)
