"""The weights that serve keeps on its disk. Each part arrives once, and the least recently used ones make room."""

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
from sparsp_core.network.line import STALL_SECONDS, Line
from sparsp_core.storage import room
from sparsp_core.transport import mirror

_PIECE_BYTES = 4 << 20
_SPARE_BYTES = 1 << 30  # of the disk, which are never filled
_DIGEST = re.compile("[0-9a-f]{64}")


class Depot:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder / f"weights-{mirror.VERSION}", limit
        files.make_private(self.folder)
        for partial in self.folder.glob("*.partial"):
            files.discard(partial)
        self._checked: set[str] = set()  # found whole, and marked as used, in this visit
        self._in_use: dict[tuple[str, int], str] = {}
        self._may_delete = False  # whether the latest shipment can fit at all

    def stored(self) -> list[str]:
        return [path.name for path in self.folder.iterdir() if _DIGEST.fullmatch(path.name)]

    def _has(self, line: Line, digest: str) -> bool:
        path = self.folder / digest
        if path.exists() and digest not in self._checked:
            found = hashlib.sha256()
            with path.open("rb") as file:
                while piece := file.read(_PIECE_BYTES):
                    found.update(piece)
                    line.beat()
            if found.hexdigest() != digest:
                with contextlib.suppress(PermissionError):  # one that is held is replaced when the part arrives
                    path.unlink()
                return False
            with contextlib.suppress(PermissionError):
                os.utime(path)
        return path.exists()

    def _room(self) -> tuple[int, int]:
        """The bytes that weights take, and the most that they may."""
        used = sum((self.folder / name).stat().st_size for name in self.stored())
        return used, min(self.limit, used + shutil.disk_usage(self.folder).free - _SPARE_BYTES)

    def _no_room(self) -> InputError:
        return InputError(f"has no room for the weights in {self.folder}. Free its disk, or raise --disk-gb.")

    def _make_room(self, size: int) -> None:
        """Nothing is deleted unless that can be enough."""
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

    def _receive(self, line: Line, digest: str, size: int) -> None:
        found, buffer = hashlib.sha256(), bytearray(_PIECE_BYTES)

        def arriving() -> Iterator[memoryview]:
            for start in range(0, size, _PIECE_BYTES):
                line.fill(piece := memoryview(buffer)[: size - start])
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

    def admit(self, shipment: dict[str, Any]) -> None:
        """`keep` names the copies that the run uses, which together take `total` bytes."""
        if (total := shipment["total"]) > self.limit:
            raise InputError(
                f"would need {total / 1e9:.3g} GB for the weights, over its limit of {self.limit / 1e9:.3g} GB. "
                "Start serve there with a higher --disk-gb."
            )
        used, limit = self._room()
        if total > max(limit, used):  # which the parts that it has could not explain
            raise self._no_room()
        self._may_delete = total <= limit
        self._in_use = {part: digest for part, digest in self._in_use.items() if part[0] in shipment["keep"]}

    def take_part(self, line: Line, pointers: str) -> None:
        line.wait_at_most(None)  # ComfyUI may be merging LoRAs. The line is cut when its visit ends
        part = line.hear()
        line.wait_at_most(STALL_SECONDS)
        name, index, digest = part["name"], int(part["index"]), part["digest"]
        if not _DIGEST.fullmatch(digest) or not name.isalnum():
            raise InputError("was sent a part with no proper name.")
        self._in_use[name, index] = digest
        if not (has := self._has(line, digest)):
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
