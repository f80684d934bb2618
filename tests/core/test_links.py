"""The links' test at start, what is remembered of it, and the time limit of torch.distributed."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch

from sparsp_core import disk_cache
from sparsp_core.errors import WorkerError
from sparsp_core.pool import links, startup
from sparsp_core.pool.devices import Device
from sparsp_core.pool.pool import Pool
from sparsp_core.transport import distributed

pytestmark = pytest.mark.usefixtures("without_comfyui")
FAULTY = "tests.core.faulty_services"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_folder", tmp_path)


def test_a_link_that_stalls_falls_back(monkeypatch):
    monkeypatch.setattr(links, "LINK_SECONDS", 4)
    started = startup.start([Device()] * 2, "distributed", f"{FAULTY}:Stalling", {}, lambda: None)
    started.pool.close()
    assert started.transport == "shared"
    assert "The distributed transport failed its test" in started.notes[0]


def test_a_link_that_changes_bytes_is_never_used_even_if_it_is_remembered(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "load", lambda _: [1e9, 1e9])
    with pytest.raises(WorkerError, match=r"No link.*wrong bytes arrived from cpu"):
        startup.start([Device()] * 2, "auto", f"{FAULTY}:Corrupting", {}, lambda: None)


def test_rates_are_remembered_until_the_link_changes(folder):
    """A start that is not confirmed takes two probes. One more than expected would put the script out of step."""
    starts = [
        ("shared", [5, 4], 4),
        ("shared", [3], 4),
        ("shared", [8], 4),  # something else used the link
        ("shared", [4], 4),
        ("shared", [2, 3], 2),  # a faster link is believed at once
        ("shared", [8], 2),
        ("shared", [8, 9], 8),  # and a slower one the second time
        ("distributed", [9, 20, 20], 8),  # gloo is tried, and is slower
        ("distributed", [7], 8),  # so it is not tried again
    ]
    script = [seconds for _, probes, _ in starts for seconds in probes]
    with contextlib.closing(Pool([Device()] * 2, f"{FAULTY}:Scripted", {"seconds": script})) as pool:
        for way, _, seconds in starts:
            assert links.open_links(pool, way, False) == ("shared", [(20 << 20) / seconds] * 2)


def test_a_transfer_whose_other_end_never_comes_gives_up(tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "TIMEOUT", timedelta(seconds=2))
    with ThreadPoolExecutor(2) as threads:
        ends = list(
            threads.map(
                lambda me: distributed.DistributedCarrier(str(tmp_path / "s"), me, 2, torch.device("cpu")), (0, 1)
            )
        )
    with pytest.raises(RuntimeError, match="Timed out"):
        ends[0].receive(1, torch.empty(4))
