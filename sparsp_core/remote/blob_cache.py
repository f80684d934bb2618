"""The weights that `serve` keeps on its disk. Each part arrives once, and the least recently used ones make room."""

import collections
import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sparsp_core import files
from sparsp_core.errors import InputError
from sparsp_core.remote.tls import STALL_SECONDS, TlsSocket
from sparsp_core.storage import room

VERSION = 1  # it names the folder of the files


def pointer(folder: str, name: str, index: int) -> Path:
    """Returns the path of a small file that appears when a part has arrived, and holds the path of that part's file."""
    return Path(folder, f"{name}-{index}")


_PIECE_BYTES = 4 << 20
_SPARE_BYTES = 1 << 30  # of the disk, which are never filled
_DIGEST = re.compile("[0-9a-f]{64}")


class BlobCache:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder / f"weights-{VERSION}", limit
        files.make_private(self.folder)
        for partial in self.folder.glob("*.partial"):
            files.discard(partial)
        self._checked: set[str] = set()  # found whole, and marked as used, during this connection
        self._in_use: dict[tuple[str, int], str] = {}
        self._may_delete = False  # whether the latest upload can fit at all

    def stored(self) -> list[str]:
        return [path.name for path in self.folder.iterdir() if _DIGEST.fullmatch(path.name)]

    def _has(self, sock: TlsSocket, digest: str) -> bool:
        path = self.folder / digest
        if path.exists() and digest not in self._checked:
            found = hashlib.sha256()
            with path.open("rb") as file:
                while piece := file.read(_PIECE_BYTES):
                    found.update(piece)
                    sock.beat()
            if found.hexdigest() != digest:
                with contextlib.suppress(PermissionError):  # one that is held is replaced when the part arrives
                    path.unlink()
                return False
            with contextlib.suppress(PermissionError):
                os.utime(path)
        return path.exists()

    def _room(self) -> tuple[int, int]:
        """Returns the bytes that the stored weights take, and the most that they may."""
        used = sum((self.folder / name).stat().st_size for name in self.stored())
        return used, min(self.limit, used + shutil.disk_usage(self.folder).free - _SPARE_BYTES)

    def _no_room(self) -> InputError:
        return InputError(f"has no room for the weights in {self.folder}. Free its disk, or raise --disk-gb.")

    def _make_room(self, size: int) -> None:
        """Deletes the least recently used parts until `size` bytes fit, or none if that cannot be enough."""
        (used, limit), needed = self._room(), set(self._in_use.values())
        unused = [self.folder / name for name in self.stored() if name not in needed]
        if self._may_delete and used + size - sum(path.stat().st_size for path in unused) <= limit:
            for path in sorted(unused, key=lambda path: path.stat().st_mtime):
                if used + size > limit:
                    with contextlib.suppress(PermissionError):  # Windows keeps a file that a worker still maps
                        freed = path.stat().st_size
                        path.unlink()
                        used -= freed
        if used + size > limit:
            raise self._no_room()

    def _receive(self, sock: TlsSocket, digest: str, size: int) -> None:
        found, buffer = hashlib.sha256(), bytearray(_PIECE_BYTES)

        def arriving() -> Iterator[memoryview]:
            for start in range(0, size, _PIECE_BYTES):
                sock.fill(piece := memoryview(buffer)[: size - start])
                found.update(piece)
                yield piece

        pieces = arriving()
        try:
            with files.replacing(self.folder / digest, private=True) as partial, partial.open("wb") as file:
                file.writelines(pieces)
                if found.hexdigest() != digest:
                    raise InputError("got weights that differ from their digest. Check both machines' RAM.")
        except OSError as error:
            if not room.is_full(error):
                raise
            collections.deque(pieces, 0)  # the sender hears nothing until it has sent them all
            raise self._no_room() from None

    def admit(self, transfer: dict[str, Any]) -> None:
        """Accepts an upload, or raises if it cannot fit. `keep` names the run's copies, which take `total` bytes."""
        if (total := transfer["total"]) > self.limit:
            raise InputError(
                f"would need {total / 1e9:.3g} GB for the weights, over its limit of {self.limit / 1e9:.3g} GB. "
                "Start serve there with a higher --disk-gb."
            )
        used, limit = self._room()
        if total > max(limit, used):  # which the parts that it has could not explain
            raise self._no_room()
        self._may_delete = total <= limit
        self._in_use = {part: digest for part, digest in self._in_use.items() if part[0] in transfer["keep"]}

    def take_part(self, sock: TlsSocket, pointers: str) -> None:
        sock.wait_at_most(None)  # ComfyUI may be merging LoRAs. The socket is cut when its connection ends
        part = sock.recv_json()
        sock.wait_at_most(STALL_SECONDS)
        name, index, digest = part["name"], int(part["index"]), part["digest"]
        if not _DIGEST.fullmatch(digest) or not name.isalnum():
            raise InputError("was sent a part with no proper name.")
        self._in_use[name, index] = digest
        if not (has := self._has(sock, digest)):
            self._make_room(part["size"])
        sock.send_json(has=has)
        if not has:
            self._receive(sock, digest, part["size"])
        self._checked.add(digest)
        if not (path := pointer(pointers, name, index)).exists():
            with files.replacing(path) as partial:
                partial.write_text(str(self.folder / digest), encoding="utf-8")
        sock.send_json(stored=self.stored())

    def end_connection(self) -> None:
        self._checked, self._in_use = set(), {}
