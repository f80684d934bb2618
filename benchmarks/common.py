"""Interleaved timing, and the results' files."""

import json
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from scripts.comfyui import ROOT

RESULTS = ROOT / "benchmarks" / "results"
IMAGES = ROOT / "docs" / "images"


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(runs: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    """Each run's seconds. They take turns, so that a change in the machine meets them all."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            seconds[name].append(run())
    return seconds


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": round(statistics.median(values), 3), "low": round(min(values), 3), "high": round(max(values), 3)}


def speed_up(baseline: Sequence[float], ours: Sequence[float]) -> dict[str, float]:
    return spread([theirs / mine for theirs, mine in zip(baseline, ours, strict=True)])


def times_of_workers(report: Mapping[str, Any]) -> list[dict[str, float]]:
    return [{key: value for key, value in worker.items() if key.endswith("_s")} for worker in report["workers"]]


def peak_during(work: Callable[[], Any], measure: Callable[[], float], every: float) -> tuple[float, Any]:
    """The highest measurement, and the work's result."""
    done, seen = threading.Event(), [measure()]

    def watch() -> None:
        while not done.wait(every):
            seen[0] = max(seen[0], measure())

    (watcher := threading.Thread(target=watch)).start()
    try:
        result = work()
    finally:
        done.set()
        watcher.join()
    return seen[0], result


class Results:
    """Rows by name. A run of some rows keeps the others from earlier."""

    def __init__(self, name: str) -> None:
        self._path = RESULTS / f"{name}.json"

    @property
    def rows(self) -> dict[str, Any]:
        return json.loads(self._path.read_text()) if self._path.exists() else {}

    def add(self, name: str, **figures: Any) -> None:
        print(name, json.dumps(figures), flush=True)
        RESULTS.mkdir(exist_ok=True)
        self._path.write_text(json.dumps({**self.rows, name: figures}, indent=1))
