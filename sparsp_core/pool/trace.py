"""Workers' timelines in the Trace Event format, which Perfetto opens."""

import json
from pathlib import Path
from typing import Any

from sparsp_core.pool.pool import Pool
from sparsp_core.worker.link_service import ReadSpans


def write_trace(pool: Pool, path: Path) -> None:
    timelines = pool.call(pool.everyone, ReadSpans())
    origin = min(start for spans in timelines for _, _, start, _ in spans)
    events: list[dict[str, Any]] = []
    for worker, spans in enumerate(timelines):
        track = {"pid": 1, "tid": worker + 1}
        name = f"worker {worker} ({pool.devices[worker].name})"
        events.append({**track, "ph": "M", "name": "thread_name", "args": {"name": name}})
        for state, label, start, stop in spans:
            first, last = (round(1e6 * (moment - origin)) for moment in (start, stop))
            events.append({**track, "ph": "X", "name": state, "ts": first, "dur": last - first, "args": {"in": label}})
    path.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
