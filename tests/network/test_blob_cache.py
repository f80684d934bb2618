"""The weights on a machine's disk."""

import contextlib
import hashlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sparsp_core.errors import InputError
from sparsp_core.remote import blob_cache as depot_module
from sparsp_core.remote.blob_cache import BlobCache
from sparsp_core.weights import remote
from sparsp_core.weights.shared import PartState


def bring(blob_cache, name, number, keep=(), digest=None, parts=1):
    """Whether the part had to be sent. Each is a little over 4,096 bytes."""
    data = b"".join(remote.file_of({"layer": {"weight": torch.full((3, 5), number, dtype=torch.bfloat16)}}))
    part, told = {"name": name, "index": 0, "digest": digest or hashlib.sha256(data).hexdigest(), "size": len(data)}, {}

    def fill(buffer):
        buffer[:] = data

    blob_cache.admit({"total": parts * len(data), "keep": [name, *keep]})
    blob_cache.take_part(
        SimpleNamespace(
            recv_json=lambda: part, send_json=told.update, fill=fill, beat=lambda: None, wait_at_most=lambda _: None
        ),
        str(blob_cache.folder.parent),
    )
    opened = remote.RemoteAddress(str(blob_cache.folder.parent), name, ()).open()
    assert opened.state(0) == PartState.FINAL
    for copy in None, opened.pieces(0)[0].clone():  # in the file, and as a card has it
        assert opened.read(0, copy)["layer"]["weight"].tolist() == [[number] * 5] * 3
    return not told["has"]


def test_parts_arrive_once_and_the_least_recently_used_make_room(tmp_path):
    blob_cache = BlobCache(tmp_path, 9000)
    assert [bring(blob_cache, f"a{n}", number) for n, number in enumerate([1, 2, 1])] == [True, True, False]
    blob_cache = BlobCache(tmp_path, 9000)
    assert [bring(blob_cache, f"b{n}", number) for n, number in enumerate([1, 3, 1, 2])] == [False, True, False, True]
    assert sum(path.stat().st_size for path in blob_cache.folder.iterdir()) <= 9000


def test_a_damaged_file_is_sent_again_and_a_damaged_transfer_is_not_kept(tmp_path):
    bring(blob_cache := BlobCache(tmp_path, 9000), "a", 1)
    (path,) = blob_cache.folder.iterdir()
    path.write_bytes(path.read_bytes()[:4096] + b"x" * 256)
    blob_cache = BlobCache(tmp_path, 9000)
    assert bring(blob_cache, "b", 1)
    with pytest.raises(InputError, match="differ from their digest"):
        bring(blob_cache, "c", 2, digest="0" * 64)
    assert list(blob_cache.folder.iterdir()) == [path]


def test_what_a_run_uses_is_never_dropped_to_make_room(tmp_path):
    bring(blob_cache := BlobCache(tmp_path, 5000), "a", 1)
    with pytest.raises(InputError, match="raise --disk-gb"):
        bring(blob_cache, "b", 2, keep=["a"])
    with pytest.raises(InputError, match="over its limit"):
        bring(BlobCache(tmp_path, 100), "b", 2)


@pytest.mark.parametrize(("free", "parts"), [(-5000, 1), (-3000, 2)])
def test_a_full_disk_costs_no_weights_if_the_new_ones_cannot_fit_anyway(tmp_path, monkeypatch, free, parts):
    for number in 1, 2:
        bring(blob_cache := BlobCache(tmp_path, 10**6), f"a{number}", number)
    before = blob_cache.stored()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=depot_module._SPARE_BYTES + free))
    with pytest.raises(InputError, match="has no room"):
        bring(blob_cache, "b", 3, parts=parts)
    assert blob_cache.stored() == before
    assert len(before) == 2


def test_a_disk_that_fills_within_a_part_hears_it_out_and_then_refuses(tmp_path, monkeypatch):
    @contextlib.contextmanager
    def full(*_, **__):
        yield Path("/dev/full")

    sizes, blob_cache = [], BlobCache(tmp_path, 10**9)
    monkeypatch.setattr(depot_module.files, "replacing", full)
    with pytest.raises(InputError, match="has no room"):
        blob_cache._receive(SimpleNamespace(fill=lambda piece: sizes.append(len(piece))), "0" * 64, 10**7)
    assert sum(sizes) == 10**7


def test_weights_are_closed_to_other_users(tmp_path):
    (tmp_path / "weights-1").mkdir(0o755)
    bring(blob_cache := BlobCache(tmp_path, 9000), "a", 1)
    assert [path.stat().st_mode & 0o777 for path in (blob_cache.folder, *blob_cache.folder.iterdir())] == [0o700, 0o600]
