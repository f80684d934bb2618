"""Which weights stay on a worker's card. The others pass through slots there, and nothing is ever copied back."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import torch
from torch import Tensor

from sparsp_core.plan.memory import SLOTS
from sparsp_core.transport.master import Modules, Parts
from sparsp_core.worker.hardware import Hardware


class Binder(Protocol):
    """Points a network's modules at a part's tensors, or at nothing."""

    def bind(self, part: int, modules: Modules) -> None: ...

    def unbind(self, part: int) -> None: ...


def evenly(layers: range) -> list[int]:
    """The layers in an order whose every beginning is spread evenly, so that fetches have compute to hide behind."""
    bits = len(layers).bit_length()
    turns = (int(f"{turn:0{bits}b}"[::-1], 2) for turn in range(1 << bits))
    return list(dict.fromkeys(layers[turn * len(layers) >> bits] for turn in turns))


class Shelf:
    """One model's parts, as one worker uses them: its own `layers`, and the last two, which lie outside the layers.

    `core` must be on the card. The modules of `loose` can also fetch their own weights from RAM at each use.
    """

    def __init__(self, master: Parts, layers: range, binder: Binder) -> None:
        self.master, self.layers, self._binder = master, layers, binder
        self.core, self.loose = len(master.parts) - 2, len(master.parts) - 1
        self.kept: set[int] = set()  # the parts that are to stay on the card
        self.resident: dict[int, Tensor] = {}  # those that are there
        self.fetched: set[int] = set()
        self.pinned: dict[int, Tensor] = {}
        self._bound: dict[int, Tensor | None] = {}

    def size(self, parts: Iterable[int]) -> int:
        return sum(self.master.parts[part].size for part in parts)

    @property
    def own(self) -> list[int]:
        """Its parts, in the order in which they get room."""
        return [self.core, self.loose, *evenly(self.layers)]

    def keep(self, room: int, among: Iterable[int]) -> int:
        """Choose the parts that fit, drop the others, and give the room that is left."""
        self.kept = set()
        for part in among:
            if self.size([part]) <= room:
                self.kept.add(part)
                room -= self.size([part])
        for part in self.resident.keys() - self.kept:
            self.unbind(part)
            del self.resident[part]
        return room

    def bind(self, part: int, copy: Tensor | None) -> None:
        """To its copy on the card, or with None to the master copy. A layer keeps its slot, so this happens once."""
        if part not in self._bound or self._bound[part] is not copy:
            self._bound[part] = copy
            self._binder.bind(part, self.master.read(part, copy))

    def unbind(self, part: int) -> None:
        if part in self._bound:
            del self._bound[part]
            self._binder.unbind(part)


class Residency:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.shelves: dict[str, Shelf] = {}  # least recently used first
        self.fetcher = ThreadPoolExecutor(1, "sparsp-fetch")
        self._slots: list[Tensor] = []
        self._slot_sizes: list[int] = []
        self._pin_budget = 0

    def arrange(self, models: Sequence[str], room: int, pin_budget: int) -> None:
        """A run's `models` share the room evenly, so a change of expert moves nothing. Others keep what is left."""
        for model in models:
            self.shelves[model] = self.shelves.pop(model)
        self._pin_budget = pin_budget
        for shelf in self.shelves.values():
            if self._pinned_bytes > pin_budget:
                self._unpin(shelf)
        if not self.hardware.separate:
            return
        used, before = [self.shelves[model] for model in models], self.resident_bytes(self.shelves)
        if (whole := sum(shelf.size(shelf.own) for shelf in used)) <= room:
            self._resize_slots([])
            for shelf in used:
                shelf.keep(room, shelf.own)
            room -= whole
        else:
            slot = max((shelf.size([layer]) for shelf in used for layer in shelf.layers), default=0)
            self._resize_slots([slot] * (SLOTS if room >= SLOTS * slot else 1))
            share = (room - sum(self._slot_sizes)) // max(1, len(used))
            for shelf in used:
                shelf.keep(max(share, shelf.size([shelf.core])), shelf.own)
            room = 0
        for shelf in reversed(self.shelves.values()):
            if shelf not in used:
                room = shelf.keep(room, [part for part in shelf.own if part in shelf.resident])
        if self.resident_bytes(self.shelves) < before:
            self.hardware.release()

    def vacate(self) -> None:
        self._resize_slots([])
        for shelf in self.shelves.values():
            shelf.keep(-1, [])

    def remove(self, model: str) -> None:
        shelf = self.shelves.pop(model)
        self._unpin(shelf)
        shelf.keep(-1, [])
        for part in shelf.own:
            shelf.unbind(part)

    def resident_bytes(self, models: Iterable[str]) -> int:
        """On a CPU, what it maps."""
        shelves = [self.shelves[model] for model in models]
        return sum(shelf.size(shelf.resident if self.hardware.separate else shelf.own) for shelf in shelves)

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.hardware.device)

    def slots(self) -> list[Tensor]:
        self._slots = self._slots or [self.allocate(size) for size in self._slot_sizes]
        return self._slots

    def _resize_slots(self, sizes: list[int]) -> None:
        if sizes != self._slot_sizes:
            self._slots, self._slot_sizes = [], sizes
            for shelf in self.shelves.values():
                for layer in set(shelf.layers) - shelf.resident.keys():
                    shelf.unbind(layer)

    @property
    def _pinned_bytes(self) -> int:
        return sum(memory.nbytes for shelf in self.shelves.values() for memory in shelf.pinned.values())

    def pin(self, shelf: Shelf, part: int, memory: Tensor) -> None:
        """Pinning takes longer than one copy, so it waits for a part's second fetch."""
        wanted = part in shelf.fetched and part not in shelf.pinned
        if wanted and 0 < memory.nbytes <= self._pin_budget - self._pinned_bytes:
            if self.hardware.pin(memory):
                shelf.pinned[part] = memory
            else:
                self._pin_budget = self._pinned_bytes
        shelf.fetched.add(part)

    def _unpin(self, shelf: Shelf) -> None:
        while shelf.pinned:
            self.hardware.unpin(shelf.pinned.popitem()[1])
