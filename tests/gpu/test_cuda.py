"""The CUDA paths. All but the last need only torch, and one card serves for several workers."""

import subprocess
import sys

import pytest
import torch

from benchmarks.attention_service import SERVICE, even_spread
from scripts.comfyui import ROOT
from sparsp_core.attention.tiles import Grid
from sparsp_core.pool import devices, startup
from tests.core import definitions
from tests.core.test_exchange import PATTERNS, attend, tensors

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["shared", "distributed"])
def on_cards(request):
    cards = devices.list_cards(None)
    if request.param == "distributed" and (len(cards) < 2 or not torch.distributed.is_nccl_available()):
        pytest.skip("needs two cards and NCCL")
    started = startup.start((cards * 2)[: max(2, min(4, len(cards)))], request.param, SERVICE, {}, lambda: None)
    assert (started.transport, started.notes) == (request.param, [])
    yield started.pool
    started.pool.close()


@pytest.mark.parametrize("exchange", ["routed", "ulysses"])
@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.name)
def test_attention_across_cards(on_cards, pattern, exchange):
    grid, qkv = (16, 10, 13), tensors(5, 2080)
    spread, expected = (
        even_spread(Grid(*grid), pattern, len(on_cards.everyone)),
        definitions.attention(pattern, grid, *qkv),
    )
    for _ in range(20):  # a missing wait between streams shows only now and then
        torch.testing.assert_close(attend(on_cards, spread, exchange, qkv), expected, atol=1e-3, rtol=1e-3)


def test_the_doctor_on_this_machines_cards(host):
    twice = ["--devices", "0,0"] if len(devices.list_cards(None)) == 1 else []
    done = subprocess.run(
        [sys.executable, "-m", "sparsp_core", "doctor", *twice], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
