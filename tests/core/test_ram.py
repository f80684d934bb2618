"""Running out of RAM, as each system measures and reports it."""

import errno
import mmap
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from sparsp_core.out_of_memory import is_out_of_memory
from sparsp_core.planner.memory import NoRoomError
from sparsp_core.transport import regions, wiring
from sparsp_core.weights import ram

GB = 1 << 30


def windows_error(code):
    error = OSError(errno.EINVAL, "Die Auslagerungsdatei ist zu klein, um diesen Vorgang durchzuführen")
    error.winerror = code
    return error


def test_this_systems_own_failure_is_recognised():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(1 << 50, dtype=torch.uint8)
    assert is_out_of_memory(failure.value)


@pytest.mark.parametrize(
    ("error", "full"),
    [
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8589934592 bytes."), True),
        (RuntimeError("bad allocation"), True),
        (RuntimeError("std::bad_alloc"), True),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True),
        (OSError(errno.ENOMEM, "Nicht genügend Hauptspeicher verfügbar"), True),
        (windows_error(1455), True),
        (windows_error(8), True),
        (windows_error(5), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_each_systems_failure_is_recognised_in_any_language(error, full):
    assert is_out_of_memory(error) == full


@pytest.mark.parametrize(
    ("settings", "disk_free", "expected"),
    [
        ([], 500, (3, 3)),  # there is no page file, and what is free in RAM is already promised
        ([r"C:\pagefile.sys 4096 4096"], 500, (3, 3)),
        ([r"C:\pagefile.sys 1024 16384"], 500, (15, 15)),
        ([r"?:\pagefile.sys"], 500, (20, 95)),  # three times the RAM
        ([r"C:\pagefile.sys 0 0"], 10, (13, 13)),
        ([r"D:\pagefile.sys 0 0"], 150, (20, 24)),  # an eighth of its disk
        ([r"C:\page file.sys 2048 2048", r"D:\pagefile.sys 2048 8192", r"E:\pagefile.sys", ""], 150, (9, 9)),
    ],
)
def test_windows_has_room_for_its_free_commit_and_what_its_page_files_can_grow(
    monkeypatch, settings, disk_free, expected
):
    def disk_usage(root):
        if root == "E:\\":
            raise FileNotFoundError
        return SimpleNamespace(total={"C:\\": 1000, "D:\\": 200}[root] * GB, free=disk_free * GB)

    monkeypatch.setenv("SYSTEMDRIVE", "C:")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=32 * GB, available=20 * GB))
    monkeypatch.setattr(ram, "_commit", lambda: (36 * GB, 3 * GB, settings))
    monkeypatch.setattr(ram, "_container_room", lambda: None)
    monkeypatch.setattr(ram.shutil, "disk_usage", disk_usage)
    assert ram.free_bytes() == tuple(count * GB for count in expected)


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows, or scripts/wine.py")
def test_the_commit_is_read_from_windows():
    limit, free, settings = ram._commit()
    total = psutil.virtual_memory().total
    assert 0 < free < limit
    assert total / 2 < limit < 100 * total
    assert settings
    assert all(":\\" in setting for setting in settings if setting)


@pytest.mark.parametrize("make", [lambda: regions.Region(4096), lambda: wiring.Wiring(0, "x", {}, {}).map_rings()])
def test_shared_memory_waits_for_the_page_file_to_grow_and_is_otherwise_refused_in_words(monkeypatch, make):
    def refusing(_, size, tagname):
        if refusals:
            raise windows_error(refusals.pop())
        return mmap.mmap(-1, size)

    for module in (regions, wiring):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
        monkeypatch.setattr(module, "mmap", SimpleNamespace(mmap=refusing))
    monkeypatch.setattr(wiring, "_GROWTH_PAUSES", (0, 0))
    refusals = [1455] * 2
    make()
    refusals = [1455] * 3
    with pytest.raises(NoRoomError, match=r"GB of RAM.*enlarge the page file"):
        make()
    refusals = [5]
    with pytest.raises(OSError, match="Auslagerungsdatei"):
        make()


def test_a_region_is_one_memory_for_all_who_map_it_and_a_file_is_mapped_as_it_is(tmp_path):
    region = regions.Region(1 << 20)
    region.address.map()[-1] = 7
    (path := tmp_path / "model").write_bytes(b"\1\r\n")
    assert (int(region.memory[-1]), regions.File.at(str(path)).map().tolist()) == (7, [1, 13, 10])
