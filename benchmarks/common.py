"""What the benchmarks share: timing, peaks and the results' files."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from sparsp_core.diagnostics.figures import Row
from sparsp_core.diagnostics.figures import interleaved as interleaved
from sparsp_core.diagnostics.figures import speed_up as speed_up
from sparsp_core.diagnostics.figures import spread as spread
from sparsp_core.diagnostics.figures import timed as timed
from testkit.comfyui import ROOT

RESULTS = ROOT / "benchmarks" / "results"
IMAGES = ROOT / "docs" / "images"


def times_of_workers(report: Mapping[str, Any]) -> list[dict[str, float]]:
    return [{key: value for key, value in worker.items() if key.endswith("_s")} for worker in report["workers"]]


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

    def extend(self, rows: Iterable[Row]) -> None:
        for name, figures in rows:
            self.add(name, **figures)
