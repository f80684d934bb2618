"""One use of a pool, ready for jobs from the moment that it exists: its layout, its weights and its report."""

import time
import uuid
from pathlib import Path
from typing import Any

import comfy.model_management as memory
import folder_paths
import psutil

from sparsp_core.errors import WorkerError
from sparsp_core.host.engine.choices import Choices
from sparsp_core.host.engine.courier import Courier
from sparsp_core.host.engine.order import Order
from sparsp_core.host.engine.pools import Warm, hidden_cards
from sparsp_core.host.runner.requests import Arrange
from sparsp_core.host.ui.live import Live
from sparsp_core.parallel.dispatch import Dispatcher
from sparsp_core.plan.planner import Estimate
from sparsp_core.plan.work import Work
from sparsp_core.pool.margins import Margins
from sparsp_core.pool.pool import Pool
from sparsp_core.pool.protocol import Reset
from sparsp_core.pool.trace import write_trace
from sparsp_core.transport.wiring import ring_bytes
from sparsp_core.worker.link_service import Begin

_PINNED_SHARE = 0.4  # of RAM, for ComfyUI and the pool together; Windows fails at half


def pin_budget(pool: Pool, worker: int) -> int:
    """What a worker may pin of the weights, of what ComfyUI's own limit leaves beside the pool's rings."""
    if worker not in pool.near:
        return 0  # it maps files, which cannot be pinned
    workers = len(pool.near)
    limit = min(getattr(memory, "MAX_PINNED_MEMORY", 0), _PINNED_SHARE * psutil.virtual_memory().total)
    return max(0, int(limit - getattr(memory, "TOTAL_PINNED_MEMORY", 0)) - ring_bytes(workers)) // workers


class Session:
    def __init__(self, warm: Warm, order: Order, margins: Margins, live: Live) -> None:
        self.warm, self.pool, self._order, self._margins = warm, warm.pool, order, margins
        self._sent = {name: site.shipper.sent_bytes for name, site in self.pool.sites.items()}
        chosen = Choices(warm, order, live.say, lambda work, estimate: self._arrange(work, estimate, []))
        self._estimate, self.layout, self.attention = chosen.estimate, chosen.estimate.layout, chosen.attention
        self.decoding = chosen.work.decoding
        self._kernels = chosen.verdict.kernels if chosen.attention is order.attention else {}
        self._notes = [*warm.started.notes, *warm.notes, *hidden_cards(order.settings), *chosen.notes]
        self._notes += [note for model in order.models for note in model.fit.notes]
        live.say("Handing the model to the workers")
        # Stochastic rounding differs between kinds of card, so only those like ComfyUI's own may merge.
        mergers = [worker for worker in self.layout.members if worker in warm.like_host]
        self.stored_bytes = warm.store.provide(order.models, self.layout, mergers, live.prompt_id, self._notes.append)
        warm.store.ship(order.models, self.layout, chosen.next_layout)
        self._arrange(chosen.work, chosen.estimate, [model.key for model in order.models])
        self.dispatcher = Dispatcher(self.pool, self.layout, self.attention)
        self.courier = Courier(self.pool, self.layout, self.sparse)
        settings = order.settings
        self.pool.call(self.pool.everyone, Begin(trace=settings.trace, link_precision=settings.link_precision))
        self._began = time.monotonic()

    def _arrange(self, work: Work, estimate: Estimate, models: list[str]) -> None:
        net, layout, weights = work.network, estimate.layout, {}
        for worker in layout.members:
            own = layout.layers(layout.stage_of(worker))
            size = work.experts * (net.other_bytes + sum(net.layer_bytes[own.start : own.stop]))
            weights[worker] = size if self.warm.started.speeds.by_worker[worker]["upload_bytes"] else 0
        for worker, room in self._margins.rooms(work, self.pool.devices, estimate.room, weights).items():
            pins = pin_budget(self.pool, worker)
            self.pool.submit([worker], Arrange(models=list(dict.fromkeys(models)), room=room, pin_budget=pins))

    @property
    def sparse(self) -> bool:
        return self.attention.pattern.name != "dense"

    @property
    def estimated_seconds(self) -> float:
        return self._estimate.seconds * self.warm.pace

    def workers(self) -> list[dict[str, Any]]:
        """Each worker's time, memory and traffic so far."""
        return [
            {
                "device": self.pool.devices[worker].name,
                "stage": self.layout.stage_of(worker),
                **self.pool.meters[worker],
                **({"kernel": self._kernels[worker]} if self._kernels else {}),
            }
            for worker in self.layout.members
        ]

    def _machines(self) -> dict[str, Any]:
        found = {}
        for name, site in self.pool.sites.items():
            route, sent = self.warm.started.routes[frozenset(("", name))], site.shipper.sent_bytes - self._sent[name]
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
                trace = self._write_trace() if self._order.settings.trace else None
                self.warm.started.speeds.review([worker["compute_s"] for worker in workers])
        except WorkerError as error:
            self._notes.append(f"A worker was lost after the work was done. {str(error).splitlines()[0]}")
        estimated, decoders = self.estimated_seconds, list(self.decoding.parts if self.decoding else ())
        if as_planned and seconds > 1:
            self.warm.pace = seconds / self._estimate.seconds
        return {
            "sampling_seconds": round(seconds, 3),
            "estimated_seconds": round(estimated, 3),
            "simulated_seconds": round(self._estimate.seconds, 3),
            "layout": {**self.layout.to_json(), "decoders": decoders, "transport": self.warm.started.transport},
            "workers": workers,
            "traffic": {name: sum(worker[name] for worker in workers) for name in ("kv_bytes", "ring_bytes")},
            "machines": self._machines(),
            "notes": self._notes,
            "trace": trace,
        }
