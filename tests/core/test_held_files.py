"""Every file that the pack writes by renaming, while a virus scanner holds it."""

import asyncio
import os
import shutil
import sys
import threading
from pathlib import Path

import aiohttp
import numpy as np
import pytest
import torch
from aiohttp import test_utils, web

from sparsp_core import disk_cache, files
from sparsp_core.cli.client import Client
from sparsp_core.remote.blob_cache import BlobCache
from sparsp_core.storage.journal import Journal
from sparsp_core.video import mp4
from tests.core.meshes import until
from tests.network.test_blob_cache import bring


class Scanner:
    """Takes each file just before its first rename. On Windows it really holds it; elsewhere that is imitated."""

    def __init__(self, monkeypatch):
        self.seconds, self.lets_read, self.held, self._seen = None, True, {}, set()
        replace = Path.replace
        monkeypatch.setattr(Path, "replace", lambda path, target: self._take(path) or replace(path, target))
        if sys.platform != "win32":
            monkeypatch.setattr(Path, "unlink", self._refusing(Path.unlink, lambda: True))
            monkeypatch.setattr(shutil, "copyfile", self._refusing(shutil.copyfile, lambda: not self.lets_read))
            replace = self._refusing(replace, lambda: True)

    def _refusing(self, action, applies):
        def refuse(path, *args, **options):
            if path in self.held and applies():
                raise PermissionError(13, "The file is being used by another process")
            return action(path, *args, **options)

        return refuse

    def _take(self, path):
        if path not in self._seen:
            self._seen.add(path)
            self.held[path] = self._open(path)
            if self.seconds:
                threading.Timer(self.seconds, self.let_go).start()

    def _open(self, path):
        if sys.platform != "win32":
            return os.open(path, os.O_RDONLY)
        import _winapi
        import msvcrt

        sharing = int(self.lets_read)  # FILE_SHARE_READ
        handle = _winapi.CreateFile(str(path), _winapi.GENERIC_READ, sharing, 0, _winapi.OPEN_EXISTING, 0, 0)
        return msvcrt.open_osfhandle(handle, os.O_RDONLY)

    def let_go(self):
        while self.held:
            os.close(self.held.popitem()[1])


@pytest.fixture
def scanner(monkeypatch):
    monkeypatch.setattr(files, "_DELETE_SECONDS", 5)
    yield (made := Scanner(monkeypatch))
    made.let_go()


def video(folder, _):
    mp4.write_segment(piece := folder / "piece.mp4", np.zeros((3, 16, 16, 3), np.uint8), 16, 19, lambda: None)
    mp4.join([piece, piece], folder / "whole.mp4", 16, {})
    assert len(mp4.read_planes(folder / "whole.mp4")) == 6


def journal(folder, _):
    written = Journal(folder, "job")
    for block in range(2):
        written.save_block(block, torch.full((3,), block), 4)
    assert not written.notes
    assert [Journal(folder, "job").block(block)[0].tolist() for block in range(2)] == [[0] * 3, [1] * 3]


def measurement(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_folder", folder)
    for value in (1, 2):
        disk_cache.store("speed", value)
        assert disk_cache.load("speed") == value


def weights(folder, _):
    assert bring(BlobCache(folder, 9000), "a", 1)
    assert not bring(BlobCache(folder, 9000), "b", 1)  # serve starts again, beside the file that is still held


def download(folder, _):
    async def view(_):
        return web.Response(body=b"video")

    async def fetch():
        (app := web.Application()).router.add_get("/view", view)
        async with test_utils.TestServer(app) as server, aiohttp.ClientSession() as http:
            file = {"filename": "a.mp4", "subfolder": "", "type": "output"}
            await Client(http, f"127.0.0.1:{server.port}").download(file, folder / "a.mp4")

    asyncio.run(fetch())
    assert (folder / "a.mp4").read_bytes() == b"video"


WRITERS = [video, journal, measurement, weights, download]


@pytest.mark.parametrize("write", WRITERS)
def test_a_file_that_is_held_for_a_moment_is_renamed_afterwards(scanner, write, tmp_path, monkeypatch):
    scanner.seconds = 0.1
    monkeypatch.setattr(files, "_RENAME_SECONDS", 30)
    monkeypatch.setattr(shutil, "copyfile", lambda *_: pytest.fail("it was copied, which a crash could tear"))
    write(tmp_path, monkeypatch)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(("write", "lets_read"), [*((write, True) for write in WRITERS), (video, False)])
def test_a_file_that_stays_held_is_not_lost_and_its_leftover_goes_once_it_is_free(
    scanner, write, lets_read, tmp_path, monkeypatch
):
    scanner.lets_read = lets_read
    monkeypatch.setattr(files, "_RENAME_SECONDS", 0.05)
    write(tmp_path, monkeypatch)
    assert list(tmp_path.rglob("*.partial"))
    scanner.let_go()
    until(lambda: not list(tmp_path.rglob("*.partial")))


def test_a_write_that_fails_leaves_the_earlier_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("before")
    with pytest.raises(ZeroDivisionError), files.replacing(path) as partial:
        partial.write_text(str(partial.write_text("half") / 0))
    assert [found.read_text() for found in tmp_path.iterdir()] == ["before"]
