"""The CUDA paths. All but the last need only torch, and one card serves for several workers."""

import subprocess
import sys

import pytest
import torch

from sparsp_core.attention.tiles import Grid
from sparsp_core.diagnostics.service import SERVICE, CheckOutOfMemory, Swap
from sparsp_core.pool import devices, startup
from sparsp_core.transport import precision
from sparsp_core.transport.meter import Meter
from testkit.attention_service import even_spread
from testkit.comfyui import ROOT
from testkit.measures import error, with_outliers
from tests.core import definitions
from tests.core.test_exchange import PATTERNS, attend, tensors

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("without_comfyui")]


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
def test_attention_across_cards(on_cards, pattern, exchange, pytestconfig):
    grid, qkv = (16, 10, 13), tensors(5, 2080)
    spread, expected = (
        even_spread(Grid(*grid), pattern, len(on_cards.everyone)),
        definitions.attention(pattern, grid, *qkv),
    )
    for _ in range(1 if pytestconfig.getoption("cards") else 20):  # a real card shows a missing wait only now and then
        torch.testing.assert_close(attend(on_cards, spread, exchange, qkv), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("count", [1, 1 << 20, 20_000_001])  # the last is more than a ring holds
def test_copies_wait_for_the_compute_and_keep_their_memory(on_cards, count):
    assert on_cards.call([0, 1], Swap(count)) == [0, 0]


def test_a_reader_with_no_room_stays_in_step(on_cards):
    assert on_cards.call([0, 1], CheckOutOfMemory()) == [None, [0, 1, 2]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_eight_bits_on_a_card(dtype):
    x, usual = with_outliers(100)
    x = x[:, 1:].to(dtype)
    x[0] = 0
    got = precision.unpack(*precision.pack([x.cuda()]))[0].cpu()
    assert error(got[1:, 32:, usual], x[1:, 32:, usual]) < 0.007
    assert not got[0].any()


def test_the_meter_counts_the_cards_work_without_waiting_for_it():
    meter = Meter(torch.device("cuda:0"))
    meter.enter("compute")
    torch.cuda._sleep(2_000_000_000)  # cycles: about a second
    meter.enter("transfer")
    meter.enter("wait")
    assert not torch.cuda.current_stream().query()
    figures = meter.read()
    assert figures["compute_s"] > 100 * figures["transfer_s"]


def test_the_doctor_on_this_machines_cards(host):
    twice = ["--devices", "0,0"] if len(devices.list_cards(None)) == 1 else []
    done = subprocess.run(
        [sys.executable, "-m", "sparsp_core", "doctor", *twice], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
