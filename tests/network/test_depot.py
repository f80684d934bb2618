"""The weights on a machine's disk."""

import contextlib
import hashlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sparsp_core.errors import InputError
from sparsp_core.network import depot as depot_module
from sparsp_core.network.depot import Depot
from sparsp_core.transport import mirror
from sparsp_core.transport.master import State


def bring(depot, name, number, keep=(), digest=None, parts=1):
    """Whether the part had to be sent. Each is a little over 4,096 bytes."""
    data = b"".join(mirror.file_of({"layer": {"weight": torch.full((3, 5), number, dtype=torch.bfloat16)}}))
    part, told = {"name": name, "index": 0, "digest": digest or hashlib.sha256(data).hexdigest(), "size": len(data)}, {}

    def fill(buffer):
        buffer[:] = data

    depot.admit({"total": parts * len(data), "keep": [name, *keep]})
    depot.take_part(
        SimpleNamespace(hear=lambda: part, tell=told.update, fill=fill, beat=lambda: None, wait_at_most=lambda _: None),
        str(depot.folder.parent),
    )
    opened = mirror.Mirrored(str(depot.folder.parent), name, ()).open()
    assert opened.state(0) == State.FINAL
    for copy in None, opened.pieces(0)[0].clone():  # in the file, and as a card has it
        assert opened.read(0, copy)["layer"]["weight"].tolist() == [[number] * 5] * 3
    return not told["has"]


def test_parts_arrive_once_and_the_least_recently_used_make_room(tmp_path):
    depot = Depot(tmp_path, 9000)
    assert [bring(depot, f"a{n}", number) for n, number in enumerate([1, 2, 1])] == [True, True, False]
    depot = Depot(tmp_path, 9000)
    assert [bring(depot, f"b{n}", number) for n, number in enumerate([1, 3, 1, 2])] == [False, True, False, True]
    assert sum(path.stat().st_size for path in depot.folder.iterdir()) <= 9000


def test_a_damaged_file_is_sent_again_and_a_damaged_transfer_is_not_kept(tmp_path):
    bring(depot := Depot(tmp_path, 9000), "a", 1)
    (path,) = depot.folder.iterdir()
    path.write_bytes(path.read_bytes()[:4096] + b"x" * 256)
    depot = Depot(tmp_path, 9000)
    assert bring(depot, "b", 1)
    with pytest.raises(InputError, match="differ from their digest"):
        bring(depot, "c", 2, digest="0" * 64)
    assert list(depot.folder.iterdir()) == [path]


def test_what_a_run_uses_is_never_dropped_to_make_room(tmp_path):
    bring(depot := Depot(tmp_path, 5000), "a", 1)
    with pytest.raises(InputError, match="raise --disk-gb"):
        bring(depot, "b", 2, keep=["a"])
    with pytest.raises(InputError, match="over its limit"):
        bring(Depot(tmp_path, 100), "b", 2)


@pytest.mark.parametrize(("free", "parts"), [(-5000, 1), (-3000, 2)])
def test_a_full_disk_costs_no_weights_if_the_new_ones_cannot_fit_anyway(tmp_path, monkeypatch, free, parts):
    for number in 1, 2:
        bring(depot := Depot(tmp_path, 10**6), f"a{number}", number)
    before = depot.stored()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=depot_module._SPARE_BYTES + free))
    with pytest.raises(InputError, match="has no room"):
        bring(depot, "b", 3, parts=parts)
    assert depot.stored() == before
    assert len(before) == 2


def test_a_disk_that_fills_within_a_part_hears_it_out_and_then_refuses(tmp_path, monkeypatch):
    @contextlib.contextmanager
    def full(*_, **__):
        yield Path("/dev/full")

    sizes, depot = [], Depot(tmp_path, 10**9)
    monkeypatch.setattr(depot_module.files, "replacing", full)
    with pytest.raises(InputError, match="has no room"):
        depot._receive(SimpleNamespace(fill=lambda piece: sizes.append(len(piece))), "0" * 64, 10**7)
    assert sum(sizes) == 10**7


def test_weights_are_closed_to_other_users(tmp_path):
    (tmp_path / "weights-1").mkdir(0o755)
    bring(depot := Depot(tmp_path, 9000), "a", 1)
    assert [path.stat().st_mode & 0o777 for path in (depot.folder, *depot.folder.iterdir())] == [0o700, 0o600]
