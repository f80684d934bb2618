"""Where a worker's time and memory go during one run."""

import time
from collections import Counter, deque
from typing import Any, Protocol

import psutil
import torch

_SPANS = 200_000


class _Moment(Protocol):
    """A point in the device's own work, with the methods of a CUDA event."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end_event: Any) -> float: ...


class _CpuMoment:
    def __init__(self) -> None:
        self.milliseconds = 1000 * time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: "_CpuMoment") -> float:
        return end_event.milliseconds - self.milliseconds


class Meter:
    """Counts a worker's time in each state: compute, transfer (held up by K/V on its way) or wait (it has no work).

    A card lags behind the thread that feeds it, so states change at events in its stream. A wait during which it
    still had work therefore counts as compute, and only `read` waits for the card.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._process = device, psutil.Process()
        self.restart(trace=False)

    def restart(self, trace: bool) -> None:
        self.counts: Counter[str] = Counter(kv_bytes=0, ring_bytes=0, uploads=0)
        self.spans: list[tuple[str, str, float, float]] = []
        self.label = ""
        self._seconds = {"compute": 0.0, "transfer": 0.0, "wait": 0.0}
        self._ended: deque[tuple[str, str, _Moment]] = deque()  # states whose end the device may not have reached
        self._state, self._trace, self._peak = "wait", trace, 0
        self._counted_to, self._clock = self._now(), time.perf_counter()
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)

    def _now(self) -> _Moment:
        if self._device.type != "cuda":
            return _CpuMoment()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def enter(self, state: str) -> None:
        self._ended.append((self._state, self.label, self._now()))
        self._state = state
        self._count()

    def _count(self) -> None:
        while self._ended and self._ended[0][2].query():
            state, label, end = self._ended.popleft()
            seconds = self._counted_to.elapsed_time(end) / 1000
            self._seconds[state] += seconds
            if self._trace and len(self.spans) < _SPANS:
                self.spans.append((state, label, self._clock, self._clock + seconds))
            self._counted_to, self._clock = end, self._clock + seconds

    def sample_memory(self) -> None:
        """Samples a CPU worker's resident memory, whose highest value is its peak. A card keeps its own."""
        if self._device.type != "cuda":
            self._peak = max(self._peak, self._process.memory_info().rss)

    def read(self) -> dict[str, Any]:
        """Returns the seconds, peak memory and counts up to the latest change of state."""
        if self._ended:
            self._ended[-1][2].synchronize()
            self._count()
        self.sample_memory()
        peak = torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else self._peak
        seconds = {f"{state}_s": round(total, 4) for state, total in self._seconds.items()}
        return {**seconds, "peak_bytes": peak, **self.counts}
