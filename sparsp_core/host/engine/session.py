"""One run's use of a pool: its layout, the weights on the workers, its jobs and its report."""

import collections
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import comfy.model_management as memory
import folder_paths

from sparsp_core.attention.settings import Attention
from sparsp_core.host.engine.pools import Loaded, Warm, hidden_cards
from sparsp_core.host.model import patches, weights
from sparsp_core.host.model.model import Model
from sparsp_core.host.runner import requests as asks
from sparsp_core.parallel.dispatch import Dispatcher
from sparsp_core.plan import planner
from sparsp_core.plan.layout import Layout
from sparsp_core.plan.work import Work
from sparsp_core.pool.pool import Pending
from sparsp_core.pool.protocol import Reset
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.pool.trace import write_trace
from sparsp_core.worker.kernel_service import ChooseKernel
from sparsp_core.worker.link_service import Begin

_WARM_MODELS = 3  # two experts, and one of them again with another LoRA


class Session:
    estimate: planner.Estimate
    dispatcher: Dispatcher

    def __init__(self, warm: Warm, settings: PoolSettings, models: Sequence[Model], say: Callable[[str], None]) -> None:
        self.warm, self.pool, self.settings, self.models, self.say = warm, warm.started.pool, settings, models, say
        self.notes = [*warm.started.notes, *hidden_cards(settings)]
        self.notes += [note for model in models for note in patches.notes(model.patcher, model.socket)]
        self._weight_bytes = 0
        self._kernels: dict[int, str] = {}
        self._trace: str | None = None
        self.cards = warm.started.cards(int(memory.extra_reserved_memory()))
        if not all(card.bf16 for card in self.cards):
            for model in models:
                model.avoid_bf16()

    @property
    def layout(self) -> Layout:
        return self.estimate.layout

    @property
    def estimated_seconds(self) -> float:
        return self.estimate.seconds * self.warm.pace

    def plan(self, work: Work) -> None:
        loaded = self.warm.models.get(self.models[0].key)
        self.estimate = planner.choose(work, self.cards, self.settings.wishes, loaded.layout if loaded else None)
        for worker, room in self.estimate.room.items():
            self.pool.submit([worker], asks.MakeRoom(room))

    def load(self, attention: Attention) -> None:
        pool, layout, held = self.pool, self.layout, self.warm.models
        for model in self.models:
            loaded = held.pop(model.key, None)
            if loaded and (loaded.layout.workers, loaded.layout.cuts) == (layout.workers, layout.cuts):
                loaded.users.add(model.patcher)
                held[model.key] = loaded
        missing = {model.key: model for model in self.models if model.key not in held}
        wanted = [key for key, loaded in held.items() if loaded.users][len(missing) - _WARM_MODELS :]
        if missing or len(wanted) < len(held):
            self.warm.models = {key: held[key] for key in wanted}
            pool.call(pool.everyone, asks.KeepOnly(wanted))
        for worker, card in enumerate(self.cards):
            if worker not in layout.members:
                self.notes.append(f"{card.name} (worker {worker}) is left out, because the job is faster without it.")
        for key, model in missing.items():
            self._send(model)
            self.warm.models[key] = Loaded(layout)
            self.warm.models[key].users.add(model.patcher)
        if attention.pattern.name != "dense":
            self.say("Choosing each worker's sparse attention kernel")
            model = self.models[0]
            width = model.family.attention_shape(model.network)[1]
            choices = pool.call(layout.members, ChooseKernel(model.dtype, width))
            self._kernels = {worker: name for worker, (name, _) in zip(layout.members, choices, strict=True)}
        self.dispatcher = Dispatcher(pool, layout, attention)
        pool.call(pool.everyone, Begin(trace=self.settings.trace))
        self._began = time.monotonic()

    def _send(self, model: Model) -> None:
        """Weights that fit go straight to the card, so they never pile up in RAM."""
        pool, layout = self.pool, self.layout
        fits: dict[int, bool] = {}
        for stage, workers in enumerate(layout.workers):
            own = layout.layers(stage)
            size = model.sizes[-1] + sum(model.sizes[own.start : own.stop])
            pool.call(workers, asks.Build(model.key, model.blueprint, (own.start, own.stop), size))
            fits |= {worker: size <= self.estimate.room[worker] for worker in workers}
        sending: collections.deque[Pending[None]] = collections.deque()
        for layer, states in weights.parts(model.patcher, model.layers):
            readers = layout.members
            if layer is not None:
                self.say(f"Sending {model.socket} to the workers: layer {layer + 1} of {len(model.layers)}")
                readers = list(next(w for stage, w in enumerate(layout.workers) if layer in layout.layers(stage)))
            for on_card in {fits[worker] for worker in readers}:
                group = [worker for worker in readers if fits[worker] == on_card]
                sending.append(pool.submit(group, asks.AddWeights(model.key, states)))
            while len(sending) > 1:
                pool.wait(sending.popleft())
        pool.call(layout.members, asks.Seal(model.key))
        self._weight_bytes += sum(model.sizes)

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

    def finish(self, as_planned: bool) -> dict[str, Any]:
        """The pool's part of the report. A run is `as_planned` if it did all the work that was simulated."""
        self.pool.call(self.pool.everyone, Reset())
        seconds, workers = time.monotonic() - self._began, self.workers()
        if self.settings.trace:
            path = Path(folder_paths.get_output_directory(), "sparsp_traces", f"{uuid.uuid4().hex[:12]}.json")
            path.parent.mkdir(parents=True, exist_ok=True)
            write_trace(self.pool, path)
            self._trace = str(path)
        self.warm.started.speeds.review([worker["compute_s"] for worker in workers])
        estimated = self.estimated_seconds
        if as_planned and seconds > 1:
            self.warm.pace = seconds / self.estimate.seconds
        traffic = {name: sum(worker[name] for worker in workers) for name in ("kv_bytes", "ring_bytes")}
        return {
            "sampling_seconds": round(seconds, 3),
            "estimated_seconds": round(estimated, 3),
            "simulated_seconds": round(self.estimate.seconds, 3),
            "layout": {**self.layout.to_json(), "transport": self.warm.started.transport},
            "workers": workers,
            "traffic": {**traffic, "weight_bytes": self._weight_bytes},
            "notes": list(dict.fromkeys(self.notes)),
            "trace": self._trace,
        }
