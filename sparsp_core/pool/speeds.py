"""The workers' measured speeds, and when to doubt them. Another program may have had a device during its probe."""

from collections.abc import Sequence
from typing import Any

import torch

from sparsp_core import remembered
from sparsp_core.plan.work import RATES
from sparsp_core.pool.pool import Pool
from sparsp_core.worker.service import MeasureSpeeds

_UNEVEN = 0.15
_PATIENCE_SECONDS = (1, 3, 10)  # it grows, since a layout may be uneven by nature and each probe takes a second


def _uneven(values: Sequence[float]) -> bool:
    return min(values) < (1 - _UNEVEN) * max(values)


class Speeds:
    """They are measured at their first use, since ComfyUI may be busy on a card while the pool starts, and kept."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._patience = pool, list(_PATIENCE_SECONDS)
        self._keys = [
            f"speeds {device.place}{device.uuid or 'cpu'} "
            f"{pool.devices[:worker].count(device)} of {pool.devices.count(device)} "
            f"{pool.threads} threads {pool.service} torch {torch.__version__}"
            for worker, device in enumerate(pool.devices)
        ]
        self._known: list[Any] = [remembered.recall(key) for key in self._keys]

    @property
    def by_worker(self) -> list[dict[str, Any]]:
        if not all(self._known):
            self._measure()
        return self._known

    def _measure(self) -> None:
        """A worker that seems slower than another gets a second chance."""
        found = self._pool.call(self._pool.everyone, MeasureSpeeds())
        if any(_uneven([speeds[rate] for speeds in found]) for rate in RATES):
            second = self._pool.call(self._pool.everyone, MeasureSpeeds())
            found = [a | {rate: max(a[rate], b[rate]) for rate in RATES} for a, b in zip(found, second, strict=True)]
        self._known = found
        for key, speeds in zip(self._keys, found, strict=True):
            remembered.keep(key, speeds)

    def review(self, busy_seconds: Sequence[float]) -> None:
        """Measure again after a run that kept the workers busy for unequal times."""
        if _uneven(busy_seconds) and max(busy_seconds) - min(busy_seconds) > self._patience[0]:
            self._patience = self._patience[1:] or self._patience
            self._measure()
