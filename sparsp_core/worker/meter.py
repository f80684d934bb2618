"""Where a worker's time and memory go during one run."""

import time
from collections import Counter
from typing import Any

import psutil
import torch

_SPANS = 200_000


class Meter:
    """A worker is always in one state: compute, transfer (held up by K/V on its way) or wait (it has no work)."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._process = device, psutil.Process()
        self.restart(trace=False)

    def restart(self, trace: bool) -> None:
        self.counts: Counter[str] = Counter(kv_bytes=0, ring_bytes=0, uploads=0)
        self.spans: list[tuple[str, str, float, float]] = []
        self.label = ""
        self._seconds = {"compute": 0.0, "transfer": 0.0, "wait": 0.0}
        self._state, self._since, self._trace, self._peak = "wait", time.perf_counter(), trace, 0
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)

    def enter(self, state: str) -> None:
        if self._state == "compute" and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        now = time.perf_counter()
        self._seconds[self._state] += now - self._since
        if self._trace and len(self.spans) < _SPANS:
            self.spans.append((self._state, self.label, self._since, now))
        self._state, self._since = state, now

    def sample_memory(self) -> None:
        """A card keeps its own peak. A CPU worker's is the most that its process was seen to hold."""
        on_card = self._device.type == "cuda"
        held = torch.cuda.max_memory_allocated(self._device) if on_card else self._process.memory_info().rss
        self._peak = max(self._peak, held)

    def read(self) -> dict[str, Any]:
        self.sample_memory()
        seconds = {f"{state}_s": round(total, 4) for state, total in self._seconds.items()}
        return {**seconds, "peak_bytes": self._peak, **self.counts}
