"""Decides which weights stay on a worker's card. The others pass through slots there, and none is copied back."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import torch
from torch import Tensor

from sparsp_core.planner.memory import SLOTS
from sparsp_core.weights.hardware import Hardware
from sparsp_core.weights.shared import Modules, WeightParts


class Binder(Protocol):
    """Points a network's modules at a part's tensors, or at nothing."""

    def bind(self, part: int, modules: Modules) -> None: ...

    def unbind(self, part: int) -> None: ...


def evenly(layers: range) -> list[int]:
    """Orders the layers so that every prefix is spread evenly over them, and fetches have compute to hide behind."""
    bits = len(layers).bit_length()
    turns = (int(f"{turn:0{bits}b}"[::-1], 2) for turn in range(1 << bits))
    return list(dict.fromkeys(layers[turn * len(layers) >> bits] for turn in turns))


class Offloader:
    """Tracks which parts of one model a worker keeps on its card.

    The parts are its own `layers` and the last two, which lie outside the layers. `core` must be on the card. The
    modules of `loose` can also fetch their own weights from RAM at each use.
    """

    def __init__(self, weights: WeightParts, layers: range, binder: Binder) -> None:
        self.weights, self.layers, self._binder = weights, layers, binder
        self.core, self.loose = len(weights.parts) - 2, len(weights.parts) - 1
        self.kept: set[int] = set()  # the parts that are to stay on the card
        self.resident: dict[int, Tensor] = {}  # those that are there
        self.fetched: set[int] = set()
        self.pinned: dict[int, Tensor] = {}
        self._bound: dict[int, Tensor | None] = {}

    def size(self, parts: Iterable[int]) -> int:
        return sum(self.weights.parts[part].size for part in parts)

    @property
    def own(self) -> list[int]:
        """The worker's parts, in the order in which they get room."""
        return [self.core, self.loose, *evenly(self.layers)]

    def keep(self, room: int, among: Iterable[int]) -> int:
        """Chooses the parts that fit, drops the others, and returns the room that is left."""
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
        """Points a part's modules at its `copy` on the card, or with None at the shared weights.

        A layer keeps its slot, so this happens once.
        """
        if part not in self._bound or self._bound[part] is not copy:
            self._bound[part] = copy
            self._binder.bind(part, self.weights.read(part, copy))

    def unbind(self, part: int) -> None:
        if part in self._bound:
            del self._bound[part]
            self._binder.unbind(part)


class Residency:
    """Shares a worker's card, its slots and its budget of pinned memory among the loaded models."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.offloaders: dict[str, Offloader] = {}  # least recently used first
        self.fetcher = ThreadPoolExecutor(1, "sparsp-fetch")
        self._slots: list[Tensor] = []
        self._slot_sizes: list[int] = []
        self._pin_budget = 0

    def arrange(self, models: Sequence[str], room: int, pin_budget: int) -> None:
        """Divides the room evenly among a run's `models`, so a change of expert moves nothing. Others keep the rest."""
        for model in models:
            self.offloaders[model] = self.offloaders.pop(model)
        self._pin_budget = pin_budget
        for offloader in self.offloaders.values():
            if self._pinned_bytes > pin_budget:
                self._unpin(offloader)
        if not self.hardware.separate:
            return
        used, before = [self.offloaders[model] for model in models], self.resident_bytes(self.offloaders)
        if (whole := sum(offloader.size(offloader.own) for offloader in used)) <= room:
            self._resize_slots([])
            for offloader in used:
                offloader.keep(room, offloader.own)
            room -= whole
        else:
            slot = max((offloader.size([layer]) for offloader in used for layer in offloader.layers), default=0)
            self._resize_slots([slot] * (SLOTS if room >= SLOTS * slot else 1))
            share = (room - sum(self._slot_sizes)) // max(1, len(used))
            for offloader in used:
                offloader.keep(max(share, offloader.size([offloader.core])), offloader.own)
            room = 0
        for offloader in reversed(self.offloaders.values()):
            if offloader not in used:
                room = offloader.keep(room, [part for part in offloader.own if part in offloader.resident])
        if self.resident_bytes(self.offloaders) < before:
            self.hardware.release()

    def offload(self) -> None:
        self._resize_slots([])
        for offloader in self.offloaders.values():
            offloader.keep(-1, [])

    def remove(self, model: str) -> None:
        offloader = self.offloaders.pop(model)
        self._unpin(offloader)
        offloader.keep(-1, [])
        for part in offloader.own:
            offloader.unbind(part)

    def resident_bytes(self, models: Iterable[str]) -> int:
        """Returns the bytes of these models that are on the card or, on a CPU, that the worker maps."""
        offloaders = [self.offloaders[model] for model in models]
        return sum(
            offloader.size(offloader.resident if self.hardware.separate else offloader.own) for offloader in offloaders
        )

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.hardware.device)

    def slots(self) -> list[Tensor]:
        self._slots = self._slots or [self.allocate(size) for size in self._slot_sizes]
        return self._slots

    def _resize_slots(self, sizes: list[int]) -> None:
        if sizes != self._slot_sizes:
            self._slots, self._slot_sizes = [], sizes
            for offloader in self.offloaders.values():
                for layer in set(offloader.layers) - offloader.resident.keys():
                    offloader.unbind(layer)

    @property
    def _pinned_bytes(self) -> int:
        return sum(memory.nbytes for offloader in self.offloaders.values() for memory in offloader.pinned.values())

    def pin(self, offloader: Offloader, part: int, memory: Tensor) -> None:
        """Pins a part's memory at its second fetch, within the budget, since pinning takes longer than one copy."""
        wanted = part in offloader.fetched and part not in offloader.pinned
        if wanted and 0 < memory.nbytes <= self._pin_budget - self._pinned_bytes:
            if self.hardware.pin(memory):
                offloader.pinned[part] = memory
            else:
                self._pin_budget = self._pinned_bytes
        offloader.fetched.add(part)

    def _unpin(self, offloader: Offloader) -> None:
        while offloader.pinned:
            self.hardware.unpin(offloader.pinned.popitem()[1])
