"""The memory that a worker leaves free beyond the plan's estimate, because it once ran out. It is kept for a week."""

import time
from collections.abc import Mapping, Sequence

from sparsp_core import remembered
from sparsp_core.plan.work import Work
from sparsp_core.pool.devices import Device

_KEPT_SECONDS = 7 * 86400  # the cause may have been another program
_FEW_LAYERS = 3


class Margins:
    """For one run. A margin belongs to a device and a size of job."""

    def __init__(self) -> None:
        self._known: dict[str, int] = {}
        self._latest: dict[int, tuple[str, int, int, int]] = {}

    def _margin(self, key: str) -> int:
        if key not in self._known:
            margin, since = remembered.recall(key) or (0, 0)
            self._known[key] = margin if time.time() - since < _KEPT_SECONDS else 0
        return self._known[key]

    def rooms(
        self, work: Work, devices: Sequence[Device], planned: Mapping[int, int], weights: Mapping[int, int]
    ) -> dict[int, int]:
        """What each worker may use of its `planned` room, when it has so many bytes of `weights` to hold."""
        size = f"{work.longest * work.area} x {work.network.width} on {len(planned)}, decoding {bool(work.decoding)}"
        rooms, self._latest = {}, {}
        for worker, room in planned.items():
            device = devices[worker]
            key = f"margin {device.place}{device.uuid or 'cpu'} {devices[:worker].count(device)} {size}"
            rooms[worker] = max(0, room - self._margin(key))
            if weights[worker]:
                self._latest[worker] = key, room, min(rooms[worker], weights[worker]), max(work.network.layer_bytes)
        return rooms

    def widen(self, worker: int) -> bool:
        """Halve what a worker that ran out keeps on its card. False if that was nothing."""
        key, planned, used, layer = self._latest.get(worker, ("", 0, 0, 0))
        if not used:
            return False
        self._known[key] = planned - (used // 2 if used > _FEW_LAYERS * layer else 0)
        remembered.keep(key, (self._known[key], time.time()))
        return True
