"""Workers' timelines in the Trace Event format, which Perfetto opens."""

import json
from pathlib import Path
from typing import Any

from sparsp_core.pool.pool import Pool
from sparsp_core.worker.link_service import ReadSpans


def write_trace(pool: Pool, path: Path) -> None:
    timelines = pool.call(pool.everyone, ReadSpans())
    # Machines' clocks differ, but their timelines all began with the same request.
    origins = {name: min(span[2] for w in own for span in timelines[w]) for name, own in pool.machines.items()}
    events: list[dict[str, Any]] = []
    for worker, spans in enumerate(timelines):
        track, origin = {"pid": 1, "tid": worker + 1}, origins[pool.devices[worker].place]
        name = f"worker {worker} ({pool.devices[worker].name})"
        events.append({**track, "ph": "M", "name": "thread_name", "args": {"name": name}})
        for state, label, start, stop in spans:
            first, last = (round(1e6 * (moment - origin)) for moment in (start, stop))
            events.append({**track, "ph": "X", "name": state, "ts": first, "dur": last - first, "args": {"in": label}})
    path.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
