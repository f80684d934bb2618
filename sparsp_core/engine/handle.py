"""A started pool as a run uses it: its workers, what was measured of them, and the weights that they map."""

from collections.abc import Mapping, Sequence

import comfy.model_management as memory
import psutil
import torch

from sparsp_core import comfy_compat
from sparsp_core.planner.work import Card
from sparsp_core.pool.devices import Device
from sparsp_core.pool.startup import Started
from sparsp_core.transport.wiring import ring_bytes
from sparsp_core.weights.requests import Arrange
from sparsp_core.weights.store import WeightStore

_PINNED_SHARE = 0.4  # of RAM, for ComfyUI and the pool together; Windows fails at half


def own_device() -> Device:
    """ComfyUI's own device, without its number, which a mask may have changed."""
    if (device := memory.get_torch_device()).type != "cuda":
        return Device()
    card = torch.cuda.get_device_properties(device)
    return Device(model=card.name, uuid=str(card.uuid))


class PoolHandle:
    """A started pool with its weight store.

    `beside_host` are the workers on ComfyUI's own card, and `like_host` those on a card of the same model.
    """

    def __init__(self, started: Started) -> None:
        self.started, self.pool, self.store = started, started.pool, WeightStore(started.pool)
        self.correction = 1.0  # measured over simulated time in the latest whole run, for the next estimate
        self.notes: list[str] = []  # on the other machines, as of the latest borrowing
        own = own_device()
        self.beside_host = [worker for worker in self.pool.near if self.pool.devices[worker].uuid == own.uuid]
        self.like_host = [worker for worker in self.pool.near if self.pool.devices[worker].model == own.model]

    def cards(self) -> list[Card]:
        """The workers' devices as they are now, less the memory that ComfyUI is told to leave free."""
        return self.started.cards(int(memory.extra_reserved_memory()))

    def arrange(self, models: Sequence[str], rooms: Mapping[int, int]) -> None:
        """Tell workers which models the run uses, and how many bytes of weights each may keep on its card."""
        near, (allowed, pinned) = self.pool.near, comfy_compat.pinned_bytes()
        spare = int(min(allowed, _PINNED_SHARE * psutil.virtual_memory().total) - pinned)
        for worker, room in rooms.items():
            # Workers on other machines map files, which cannot be pinned.
            budget = max(0, spare - ring_bytes(len(near))) // len(near) if worker in near else 0
            self.pool.submit([worker], Arrange(models=list(dict.fromkeys(models)), room=room, pin_budget=budget))

    def close(self) -> None:
        self.pool.close()
        self.store.close()
