"""Shared weights: one model's tensors, kept once for all the processes of a machine.

They are cut into parts, such as layers, that travel to a card together. A part in the region is a byte for its state, a
JSON table of its modules, and a space for each module's tensors. A tensor that the model's own file can serve stays
there. Whoever writes a part sets its state last, so a reader needs no lock.
"""

import abc
import enum
import json
import math
import mmap
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sparsp_core.transport import values
from sparsp_core.transport.message import DTYPES, as_bytes
from sparsp_core.transport.regions import Address, File

_ALIGNMENT = 256  # as CUDA's allocator gives it, on which some kernels rely
_TABLE_START = 8
_TABLE_BYTES_PER_TENSOR = 160
_POLL_SECONDS = 0.002

Modules = dict[str, Any]  # by a module's name, plain data that holds its tensors
Locate = Callable[[Tensor], int | None]  # a tensor's offset in the file, if it is there


class PartState(enum.IntEnum):
    EMPTY = 0
    RAW = 1  # its LoRAs are still to be merged
    FINAL = 2


def aligned(size: int, to: int = _ALIGNMENT) -> int:
    return -(-size // to) * to


@dataclass(frozen=True, kw_only=True)
class ModuleSize:
    """The bytes that a module takes in the region, in the file, and in its part's table."""

    stored: int
    filed: int
    listed: int

    @classmethod
    def of(cls, value: Any, locate: Locate = lambda _: None, spare: int = 0) -> "ModuleSize":
        tensors: list[Tensor] = []
        listed = 2 * len(json.dumps(values.pack(value, tensors))) + _TABLE_BYTES_PER_TENSOR * (len(tensors) + 1)
        filed = sum(aligned(tensor.nbytes) for tensor in tensors if locate(tensor) is not None)
        stored = sum(aligned(tensor.nbytes) for tensor in tensors) - filed + aligned(spare)
        return cls(stored=stored, filed=filed, listed=listed)


@values.record
@dataclass(frozen=True, kw_only=True)
class Part:
    """A part's offsets in the region. `spaces` gives each module's start and stop, and `size` the bytes on a card."""

    start: int
    data: int
    stop: int
    size: int
    spaces: dict[str, tuple[int, int]]


def lay_out(needs: Sequence[Mapping[str, ModuleSize]]) -> tuple[Part, ...]:
    """Places the parts in a region. Each begins on a page of its own, so that it can be pinned by itself."""
    parts, stop = [], 0
    for modules in needs:
        start = stop
        table = sum(len(json.dumps(name)) + need.listed for name, need in modules.items())
        data = end = aligned(start + _TABLE_START + 2 + table, mmap.PAGESIZE)
        spaces = {}
        for name, need in modules.items():
            spaces[name], end = (end, end + need.stored), end + need.stored
        stop = aligned(end, mmap.PAGESIZE)
        size = stop - data + sum(need.filed for need in modules.values())
        parts.append(Part(start=start, data=data, stop=stop, size=size, spaces=spaces))
    return tuple(parts)


@values.record
@dataclass(frozen=True)
class SharedAddress:
    """All that another process needs to open the shared weights."""

    region: Address
    file: File | None
    parts: tuple[Part, ...]

    def open(self) -> "WeightParts":
        return SharedWeights(self)


class WeightParts(abc.ABC):
    """A model's weights as a worker reads them."""

    parts: tuple[Part, ...]

    @abc.abstractmethod
    def state(self, index: int) -> PartState: ...

    @abc.abstractmethod
    def pieces(self, index: int) -> list[Tensor]:
        """Returns the bytes of a part, as one or more tensors."""

    @abc.abstractmethod
    def read(self, index: int, copy: Tensor | None = None) -> Modules:
        """Returns a part's modules, as views of the part or of a `copy` that holds its pieces, aligned and in order."""

    def await_state(self, index: int, state: PartState, check: Callable[[], None]) -> None:
        """Waits until a part has reached this state. `check` ends the wait by raising."""
        while self.state(index) < state:
            check()
            time.sleep(_POLL_SECONDS)


class SharedWeights(WeightParts):
    def __init__(self, contents: SharedAddress, mapped: Tensor | None = None) -> None:
        """Opens the weights. `mapped` is the region, if this process has it mapped already."""
        self.contents, self.parts = contents, contents.parts
        self._region = contents.region.map() if mapped is None else mapped
        self._bytes = self._region.numpy()
        self._file = contents.file.map() if contents.file else self._region[:0]

    def state(self, index: int) -> PartState:
        return PartState(self._bytes[self.parts[index].start])

    def clear(self) -> None:
        """Marks every part as empty, for a region that held something else."""
        for part in self.parts:
            self._bytes[part.start] = PartState.EMPTY

    def _table(self, index: int) -> dict[str, Any]:
        if self.state(index) == PartState.EMPTY:
            return {}
        start = self.parts[index].start + _TABLE_START
        length = int.from_bytes(self._bytes[start - 4 : start].tobytes(), "little")
        return json.loads(self._bytes[start : start + length].tobytes())

    def write(
        self, index: int, modules: Iterable[tuple[str, Any]], state: PartState, locate: Locate = lambda _: None
    ) -> None:
        """Adds modules to a part, or replaces them. Their tensors must not be views of the region."""
        part, table = self.parts[index], self._table(index)
        for name, value in modules:
            tensors: list[Tensor] = []
            table[name] = [values.pack(value, tensors), places := []]
            end, stop = part.spaces[name]
            for tensor in tensors:
                if (in_file := locate(tensor)) is None:
                    if end + tensor.nbytes > stop:
                        raise RuntimeError(f"The weights of {name} have outgrown their space, as a patch widened them.")
                    self._region[end : end + tensor.nbytes].copy_(as_bytes(tensor))
                places.append(
                    [in_file is not None, end if in_file is None else in_file, str(tensor.dtype), tensor.shape]
                )
                end += aligned(tensor.nbytes) if in_file is None else 0
        text, start = json.dumps(table).encode(), part.start + _TABLE_START
        assert start + len(text) <= part.data
        self._bytes[start - 4 : start + len(text)] = bytearray(len(text).to_bytes(4, "little") + text)
        self._bytes[part.start] = state

    def pieces(self, index: int) -> list[Tensor]:
        """Returns all that the region has of the part, then each of its tensors in the file."""
        part = self.parts[index]
        places = (place for _, listed in self._table(index).values() for place in listed)
        filed = [self._file[start : start + _size(dtype, shape)] for in_file, start, dtype, shape in places if in_file]
        return [self._region[part.data : part.stop], *filed]

    def read(self, index: int, copy: Tensor | None = None) -> Modules:
        part, modules = self.parts[index], {}
        end = part.stop - part.data
        for name, (packed, places) in self._table(index).items():
            tensors = []
            for in_file, start, dtype, shape in places:
                size, memory = _size(dtype, shape), self._file if in_file else self._region
                if copy is not None:
                    memory, start = copy, end if in_file else start - part.data
                    end += aligned(size) if in_file else 0
                tensors.append(tensor_at(memory, start, dtype, shape))
            modules[name] = values.unpack(packed, tensors)
        return modules


def tensor_at(memory: Tensor, start: int, dtype: str, shape: Sequence[int]) -> Tensor:
    return memory[start : start + _size(dtype, shape)].view(DTYPES[dtype]).view(tuple(shape))


def _size(dtype: str, shape: Sequence[int]) -> int:
    return math.prod(shape) * DTYPES[dtype].itemsize
