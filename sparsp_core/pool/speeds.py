"""The workers' measured speeds, and when to doubt them. Another program may have had a device during its probe."""

from collections.abc import Sequence
from typing import Any

from sparsp_core.plan.work import RATES
from sparsp_core.pool.pool import Pool
from sparsp_core.worker.service import MeasureSpeeds

_UNEVEN = 0.15
_PATIENCE_SECONDS = (1, 3, 10)  # it grows, since a layout may be uneven by nature and each probe takes a second


def _uneven(values: Sequence[float]) -> bool:
    return min(values) < (1 - _UNEVEN) * max(values)


class Speeds:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._patience = pool, list(_PATIENCE_SECONDS)
        self.by_worker = self._measure()

    def _measure(self) -> list[dict[str, Any]]:
        """A worker that seems slower than another gets a second chance."""
        first = self._pool.call(self._pool.everyone, MeasureSpeeds())
        if not any(_uneven([speeds[rate] for speeds in first]) for rate in RATES):
            return first
        second = self._pool.call(self._pool.everyone, MeasureSpeeds())
        return [a | {rate: max(a[rate], b[rate]) for rate in RATES} for a, b in zip(first, second, strict=True)]

    def review(self, busy_seconds: Sequence[float]) -> None:
        """Measure again after a run that kept the workers busy for unequal times."""
        if _uneven(busy_seconds) and max(busy_seconds) - min(busy_seconds) > self._patience[0]:
            self._patience = self._patience[1:] or self._patience
            self.by_worker = self._measure()
