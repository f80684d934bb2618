"""The weights that serve keeps on its disk. Each part arrives once, and the least recently used ones make room."""

import contextlib
import hashlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

from sparsp_core import files
from sparsp_core.errors import InputError
from sparsp_core.network.line import Line
from sparsp_core.transport import mirror

_PIECE_BYTES = 4 << 20
_SPARE_BYTES = 1 << 30  # of the disk, which are never filled
_DIGEST = re.compile("[0-9a-f]{64}")


class Depot:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder / f"weights-{mirror.VERSION}", limit
        self.folder.mkdir(parents=True, exist_ok=True)
        for partial in self.folder.glob("*.partial"):
            files.discard(partial)
        self._checked: set[str] = set()  # found whole, and marked as used, in this visit
        self._in_use: dict[tuple[str, int], str] = {}

    def stored(self) -> list[str]:
        return [path.name for path in self.folder.iterdir() if _DIGEST.fullmatch(path.name)]

    def _has(self, digest: str) -> bool:
        path = self.folder / digest
        if path.exists() and digest not in self._checked:
            found = hashlib.sha256()
            with path.open("rb") as file:
                while piece := file.read(_PIECE_BYTES):
                    found.update(piece)
            if found.hexdigest() != digest:
                with contextlib.suppress(PermissionError):  # one that is held is replaced when the part arrives
                    path.unlink()
                return False
            with contextlib.suppress(PermissionError):
                os.utime(path)
        return path.exists()

    def _make_room(self, size: int) -> None:
        parts = sorted((self.folder / name for name in self.stored()), key=lambda path: path.stat().st_mtime)
        used = sum(path.stat().st_size for path in parts)
        limit = min(self.limit, used + shutil.disk_usage(self.folder).free - _SPARE_BYTES)
        for path in parts:
            if used + size > limit and path.name not in self._in_use.values():
                with contextlib.suppress(PermissionError):  # Windows keeps a file that a worker still maps
                    freed = path.stat().st_size
                    path.unlink()
                    used -= freed
        if used + size > limit:
            raise InputError(f"has no room for the weights in {self.folder}. Free its disk, or raise --disk-gb.")

    def _receive(self, line: Line, digest: str, size: int) -> None:
        found, buffer = hashlib.sha256(), bytearray(_PIECE_BYTES)
        with files.replacing(self.folder / digest) as partial, partial.open("wb") as file:
            for start in range(0, size, _PIECE_BYTES):
                line.fill(piece := memoryview(buffer)[: size - start])
                found.update(piece)
                file.write(piece)
            if found.hexdigest() != digest:
                raise InputError("got weights that differ from their digest. Check both machines' RAM.")

    def admit(self, shipment: dict[str, Any]) -> None:
        """`keep` names the copies that the run uses, which together take `total` bytes."""
        if (total := shipment["total"]) > self.limit:
            raise InputError(
                f"would need {total / 1e9:.3g} GB for the weights, over its limit of {self.limit / 1e9:.3g} GB. "
                "Start serve there with a higher --disk-gb."
            )
        self._in_use = {part: digest for part, digest in self._in_use.items() if part[0] in shipment["keep"]}

    def take_part(self, line: Line, pointers: str) -> None:
        part = line.hear()
        name, index, digest = part["name"], int(part["index"]), part["digest"]
        if not _DIGEST.fullmatch(digest) or not name.isalnum():
            raise InputError("was sent a part with no proper name.")
        self._in_use[name, index] = digest
        if not (has := self._has(digest)):
            self._make_room(part["size"])
        line.tell(has=has)
        if not has:
            self._receive(line, digest, part["size"])
        self._checked.add(digest)
        if not (pointer := mirror.pointer(pointers, name, index)).exists():
            with files.replacing(pointer) as partial:
                partial.write_text(str(self.folder / digest), encoding="utf-8")
        line.tell(stored=self.stored())

    def end_visit(self) -> None:
        self._checked, self._in_use = set(), {}
