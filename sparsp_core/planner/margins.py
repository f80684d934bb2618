"""The memory that a worker leaves free beyond the plan's estimate, because it once ran out. It is kept for a week."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sparsp_core import disk_cache
from sparsp_core.planner.work import Work

_KEPT_SECONDS = 7 * 86400  # the cause may have been another program
_FEW_LAYERS = 3


@dataclass(frozen=True)
class WeightBudgets:
    """The bytes of weights that each worker may keep on its card under one plan."""

    by_worker: dict[int, int]
    _margins: dict[str, int]
    _wider: dict[int, tuple[str, int]]  # the key and the size of the margin that a worker gets if it runs out

    def widen(self, worker: int) -> bool:
        """Makes later plans halve what a worker that ran out keeps on its card. Returns False if that was nothing."""
        if wider := self._wider.get(worker):
            key, self._margins[key] = wider
            disk_cache.store(key, (self._margins[key], time.time()))
        return bool(wider)


class Margins:
    """The memory margins of one run. Each belongs to a device and a size of job."""

    def __init__(self) -> None:
        self._known: dict[str, int] = {}

    def _margin(self, key: str) -> int:
        if key not in self._known:
            margin, since = disk_cache.load(key) or (0, 0)
            self._known[key] = margin if time.time() - since < _KEPT_SECONDS else 0
        return self._known[key]

    def rooms(
        self, work: Work, devices: Sequence[str], planned: Mapping[int, int], weights: Mapping[int, int]
    ) -> WeightBudgets:
        """What each worker may use of its `planned` room, when it has so many bytes of `weights` to hold."""
        size = f"{work.longest * work.area} x {work.network.width} on {len(planned)}, decoding {bool(work.decoding)}"
        rooms, wider = {}, {}
        for worker, room in planned.items():
            key = f"margin {devices[worker]} {size}"
            rooms[worker] = max(0, room - self._margin(key))
            if used := min(rooms[worker], weights[worker]):
                wider[worker] = key, room - (used // 2 if used > _FEW_LAYERS * max(work.network.layer_bytes) else 0)
        return WeightBudgets(rooms, self._known, wider)
