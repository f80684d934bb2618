"""One use of a pool by a sampler: its loaded weights, its model calls and its report."""

import json
import time
import uuid
from pathlib import Path
from typing import Any

import folder_paths

from sparsp_core.engine.dispatch import Dispatcher
from sparsp_core.engine.handle import PoolHandle
from sparsp_core.engine.model_loader import ModelLoader
from sparsp_core.engine.patch_sync import PatchSync
from sparsp_core.engine.planning import ExecutionPlan
from sparsp_core.engine.pools import hidden_cards
from sparsp_core.engine.request import SampleRequest
from sparsp_core.errors import WorkerError
from sparsp_core.planner.margins import WeightBudgets
from sparsp_core.pool.pool import Pool
from sparsp_core.pool.requests import Begin, ReadSpans, Reset
from sparsp_core.ui.progress import Progress


class Session:
    """A plan applied to a pool. Making one loads the weights, and model calls may be submitted at once."""

    def __init__(
        self,
        handle: PoolHandle,
        request: SampleRequest,
        plan: ExecutionPlan,
        rooms: WeightBudgets,
        progress: Progress,
        sent: dict[str, int],
    ) -> None:
        self.handle, self.pool, self.plan, self.layout = handle, handle.pool, plan, plan.layout
        self._traced, self._sent = request.pool.trace, sent
        self._notes = [*handle.started.notes, *handle.notes, *hidden_cards(request.pool), *plan.notes]
        self._notes += [note for model in request.models for note in model.findings.notes]
        progress.say("Handing the model to the workers")
        # Stochastic rounding differs between kinds of card, so only those like ComfyUI's own may merge.
        mergers = [worker for worker in self.layout.members if worker in handle.like_host]
        self.stored_bytes = handle.store.provide(
            request.models,
            lambda model: ModelLoader(model, delegate=bool(mergers)),
            self.layout,
            plan.next_layout,
            mergers,
            progress.prompt_id,
            self._notes.append,
        )
        handle.arrange([model.key for model in request.models], rooms.by_worker)
        self.dispatcher = Dispatcher(self.pool, self.layout, plan.attention)
        self.patch_sync = PatchSync(self.pool, self.layout, plan.sparse)
        self.pool.call(self.pool.everyone, Begin(trace=self._traced, link_precision=request.pool.link_precision))
        self._began = time.monotonic()

    @property
    def estimated_seconds(self) -> float:
        return self.plan.estimate.seconds * self.handle.correction

    def workers(self) -> list[dict[str, Any]]:
        """Each worker's time, memory and traffic so far."""
        return [
            {
                "device": self.pool.devices[worker].name,
                "stage": self.layout.stage_of(worker),
                **self.pool.meters[worker],
                **({"kernel": self.plan.kernels[worker]} if self.plan.kernels else {}),
            }
            for worker in self.layout.members
        ]

    def _machines(self) -> dict[str, Any]:
        found = {}
        for name, total in self.handle.store.sent_bytes().items():
            route, sent = self.handle.started.routes[frozenset(("", name))], total - self._sent[name]
            found[name] = {"bytes_per_second": round(route.bytes), "latency_s": route.latency, "weight_bytes": sent}
        return found

    def _write_trace(self) -> str | None:
        path = Path(folder_paths.get_output_directory(), "sparsp_traces", f"{uuid.uuid4().hex[:12]}.json")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_trace(self.pool, path)
        except OSError as error:
            self._notes.append(f"The trace could not be written: {error}.")
            return None
        return str(path)

    def report(self, as_planned: bool) -> dict[str, Any]:
        """The pool's part of the report. A run is `as_planned` if it did all the work that was simulated.

        The result is finished by now, so nothing that goes wrong here may cost it.
        """
        seconds, workers, trace = time.monotonic() - self._began, self.workers(), None
        try:
            if not self.pool.closed:
                self.pool.call(self.pool.everyone, Reset())  # the replies bring every meter up to now
                seconds, workers = time.monotonic() - self._began, self.workers()
                trace = self._write_trace() if self._traced else None
                self.handle.started.speeds.review([worker["compute_s"] for worker in workers])
        except WorkerError as error:
            self._notes.append(f"A worker was lost after the work was done. {str(error).splitlines()[0]}")
        estimated, decoders = (
            self.estimated_seconds,
            list(decoding.parts if (decoding := self.plan.work.decoding) else ()),
        )
        if as_planned and seconds > 1:
            self.handle.correction = seconds / self.plan.estimate.seconds
        return {
            "sampling_seconds": round(seconds, 3),
            "estimated_seconds": round(estimated, 3),
            "simulated_seconds": round(self.plan.estimate.seconds, 3),
            "estimated_gain": self.plan.gain([worker["compute_s"] for worker in workers], max(seconds, 1e-3)),
            "layout": {**self.layout.to_json(), "decoders": decoders, "transport": self.handle.started.transport},
            "workers": workers,
            "traffic": {name: sum(worker[name] for worker in workers) for name in ("kv_bytes", "ring_bytes")},
            "machines": self._machines(),
            "notes": self._notes,
            "trace": trace,
        }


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
