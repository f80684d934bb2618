"""The attention override takes its arguments in every way that ComfyUI's attention functions do."""

from types import SimpleNamespace

import pytest
import torch

from sparsp_core.attention.kernels.choice import KernelChoice
from sparsp_core.attention.patterns import Pattern, Sol
from sparsp_core.attention.tiles import Grid
from testkit.attention_service import even_spread, model_call_for
from tests.core import definitions
from tests.core.test_exchange import tensors
from tests.core.threads import Threads

pytestmark = pytest.mark.usefixtures("comfy_base")
GRID, TEXT = (4, 10, 15), 6
KEPT = torch.arange(600 + TEXT) < 603  # the text comes last, and half of it is padding
BIAS = torch.zeros(len(KEPT)).masked_fill(~KEPT, -1e9)
QKV = tensors(2, len(KEPT))


def attended(pattern, *args, inside="self", **options):
    """The video's rows of the result on two ranks, in raster order."""
    from comfy.ldm.modules.attention import attention_pytorch

    from sparsp_core.worker.override import AttentionWatch, Override

    def work(start):
        rank, watch = start(), AttentionWatch()
        watch.inside = inside
        override = Override(watch, rank, SimpleNamespace(before=0, guide_bias=None, attention=None), lambda: 0)
        q, k, v = rank.cut(QKV[:, None], 3)
        cut = [rank.cut(x, x.dim() - 1) if torch.is_tensor(x) else x for x in args]
        steering = {"optimized_attention_override": override}
        out = attention_pytorch(q if inside == "self" else QKV[:1], k, v, *cut, transformer_options=steering, **options)
        return rank.routing.tokens, out[0, :, : rank.count] if inside == "self" else out[0][:, rank.routing.tokens]

    job = model_call_for(even_spread(Grid(*GRID), pattern, 2), "routed")
    tokens, outs = zip(
        *Threads([KernelChoice("portable", "", "")] * 2, torch.device("cpu")).run(job, work), strict=True
    )
    return torch.cat(outs, 1)[:, torch.cat(tokens).argsort()]


@pytest.mark.parametrize(("pattern", "inside"), [(Pattern(), "self"), (Sol(0.5), "self"), (Pattern(), "from_shared")])
@pytest.mark.parametrize("mask", [BIAS[None, None], KEPT[None]], ids=["bias", "boolean"])
def test_a_scale_and_a_mask_given_by_position_are_honoured(pattern, inside, mask):
    got = attended(pattern, 2, mask, None, True, True, scale=0.1, inside=inside)
    q, k, v = QKV[:, :, :600]
    expected = definitions.attention(pattern, GRID, q * 0.1 * 16**0.5, k, v, shared=(*QKV[1:, :, 600:], BIAS[600:]))
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=1e-4)


def test_a_mask_that_varies_by_query_is_refused():
    with pytest.raises(RuntimeError, match="one value for each key"):
        attended(Pattern(), 2, BIAS.expand(5, -1), skip_reshape=True)
