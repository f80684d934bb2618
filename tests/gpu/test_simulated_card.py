"""The simulated card finds the faults that it is there for: in small programs, and when they are put into the pack."""

import contextlib
import subprocess
import sys

import pytest
import torch

from sparsp_core.diagnostics.service import Swap
from sparsp_core.errors import WorkerError
from sparsp_core.pool import devices, startup
from sparsp_core.weights.hardware import Cuda
from sparsp_core.weights.residency import Residency
from tests.core.test_residency import LAYER_BYTES, Chain
from tests.gpu.link_service import SERVICE, Break
from tests.simulated_card import machine

pytestmark = [pytest.mark.simulated, pytest.mark.usefixtures("without_comfyui")]


def faults():
    return {fault.partition(":")[0] for fault in machine.current().take_faults()}


def ones():
    return torch.ones(8, device="cuda")


@pytest.mark.parametrize(
    "mix",
    [
        lambda: ones() + torch.ones(8),
        lambda: torch.cat([ones(), torch.ones(8)]),
        lambda: torch.ones(8)[ones().long()],
        lambda: torch.randn(8, device="cuda", generator=torch.Generator()),
    ],
)
def test_mixed_devices_are_refused_and_logged(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix()
    assert faults() == {"mixed devices"}


def test_a_number_or_an_index_may_be_on_the_cpu():
    assert (ones() * torch.tensor(2.0))[torch.tensor([0, 1])].tolist() == [2, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8])
@pytest.mark.parametrize("read", [torch.sum, torch.Tensor.cpu, lambda x: torch.cat([x, x]).clone() * 0])
def test_a_read_of_unwritten_memory_is_logged(dtype, read):
    x = torch.empty(32, dtype=dtype, device="cuda")
    x[:16] = 1
    read(x[:16])
    assert not faults()
    read(x)
    assert faults() == {"unwritten memory"}
    x.index_fill_(0, torch.arange(16, 32, device="cuda"), 1)
    assert read(x).all() == read(torch.ones(32, dtype=dtype)).all()


@pytest.mark.parametrize(
    ("waits", "records", "logged"),
    [(True, True, set()), (False, True, {"missing wait"}), (True, False, {"missing record_stream"})],
)
def test_another_stream_must_wait_for_a_tensor_and_be_recorded_on_it(waits, records, logged):
    x, side = ones(), torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    if records:
        x.record_stream(side)
    with torch.cuda.stream(side):
        x + 1
    del x
    assert faults() == logged


def test_a_copy_with_pinned_ram_ends_only_when_it_is_waited_for():
    card, ram = Cuda(torch.device("cuda:0")), torch.zeros(8)
    assert card.pin(ram)
    assert ram.copy_(ones(), non_blocking=True).isnan().all()
    torch.cuda.synchronize()
    assert ram.tolist() == [1] * 8
    ones().copy_(ram, non_blocking=True)
    ram.zero_()
    card.unpin(ram)
    assert faults() == {"missing wait"}


def test_processes_share_a_cards_memory_and_a_dead_one_gives_its_part_back(machine_with):
    (card,) = machine_with("4090").cards
    card.total_bytes -= card.free_bytes() - (3 << 20)
    hold = "import sys, torch; x = torch.empty(2 << 18, device='cuda'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert torch.cuda.mem_get_info()[0] == 1 << 20
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2 << 18, device="cuda")
        other.kill()
    assert torch.empty(2 << 18, device="cuda").nbytes == 2 << 20


def test_a_slot_that_is_filled_without_waiting_for_its_layer_is_found(tmp_path):
    card = Cuda(torch.device("cuda:0"))
    card.mark = lambda mark=card.mark: mark() if torch.cuda.current_stream().cuda_stream else lambda: None
    residency = Residency(card)
    chain = Chain(residency, tmp_path, 0)
    residency.arrange(["0"], 2 * LAYER_BYTES, 0)
    assert chain.run() < 1e-3  # the numbers do not show it
    residency.remove("0")
    assert faults() == {"missing wait"}


@pytest.mark.parametrize(
    ("function", "logged"),
    [("claim", "missing record_stream"), ("Copier.follow", "missing wait"), ("SideStream.mark", "missing wait")],
)
def test_a_step_that_is_taken_out_of_the_transport_is_found(function, logged):
    with contextlib.closing(startup.start(devices.list_cards(None), "shared", SERVICE, {}, lambda: None).pool) as pool:
        assert pool.call([0, 1], Swap(1000)) == [0, 0]
        assert not faults()
        pool.call([0, 1], Break(function))
        with contextlib.suppress(WorkerError):  # what arrives may be no message at all
            pool.call([0, 1], Swap(1000))
    assert logged in faults()
