"""A master copy on another machine: a file for each part, named by its digest and mapped as it is.

A file is the length of a JSON table, that table, and from the next page on the part's tensors, each aligned.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from sparsp_core.transport import values
from sparsp_core.transport.master import Modules, Part, Parts, State, aligned, tensor_at
from sparsp_core.transport.message import as_bytes
from sparsp_core.transport.regions import File

VERSION = 1  # it names the folder of the files
_LENGTH_BYTES, _PAGE = 8, 4096


def file_of(modules: Modules) -> Iterator[Any]:
    """The file's bytes, in buffers that are views of the tensors."""
    tensors: list[Tensor] = []
    packed, places, end = values.pack(modules, tensors), [], 0
    for tensor in tensors:
        places.append([end, str(tensor.dtype), tensor.shape])
        end += aligned(tensor.nbytes)
    table = json.dumps([packed, places]).encode()
    opening = len(table).to_bytes(_LENGTH_BYTES, "little") + table
    yield opening.ljust(aligned(len(opening), _PAGE), b"\0")
    for tensor in tensors:
        yield as_bytes(tensor).numpy()
        yield bytes(aligned(tensor.nbytes) - tensor.nbytes)


def pointer(folder: str, name: str, index: int) -> Path:
    """A small file that appears when a part has arrived, and holds the path of that part's file."""
    return Path(folder, f"{name}-{index}")


@values.record
@dataclass(frozen=True)
class Mirrored:
    """All that a worker on that machine needs to open it. `folder` has the pointers."""

    folder: str
    name: str
    parts: tuple[Part, ...]

    def open(self) -> Parts:
        return _Mirror(self)


class _Mirror(Parts):
    def __init__(self, mirrored: Mirrored) -> None:
        self._mirrored, self.parts = mirrored, mirrored.parts
        self._files: dict[int, tuple[Any, Tensor]] = {}  # each part's table and data

    def state(self, index: int) -> State:
        if index not in self._files:
            with contextlib.suppress(FileNotFoundError, PermissionError):  # the latter while Windows replaces it
                path = pointer(self._mirrored.folder, self._mirrored.name, index).read_text(encoding="utf-8")
                content = File.at(path).map()
                end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].numpy().tobytes(), "little")
                table = json.loads(content[_LENGTH_BYTES:end].numpy().tobytes())
                self._files[index] = table, content[aligned(end, _PAGE) :]
        return State.FINAL if index in self._files else State.EMPTY

    def pieces(self, index: int) -> list[Tensor]:
        return [self._files[index][1]]

    def read(self, index: int, copy: Tensor | None = None) -> Modules:
        (packed, places), data = self._files[index]
        return values.unpack(packed, [tensor_at(data if copy is None else copy, *place) for place in places])
