"""Takes a model call's patches to the workers, and has them tried before their jobs are sent."""

import dataclasses
import hashlib
import uuid
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.patterns import Pattern
from sparsp_core.attention.routing import Spread
from sparsp_core.attention.tiles import Grid
from sparsp_core.host.engine.pools import own_versions
from sparsp_core.host.families.base import Args
from sparsp_core.host.families.pose_memo import SESSION
from sparsp_core.host.mismatch import NEWER, UnfitError
from sparsp_core.host.model import adapters, packing, patches, preferences, titles
from sparsp_core.host.model.model import Grain, Model
from sparsp_core.host.model.parcel import OVERRIDE, Parcel
from sparsp_core.host.runner.requests import Carry, TimeOverride, TryPatches
from sparsp_core.parallel.dispatch import Item
from sparsp_core.parallel.job import Job, Patching, Problem, RunJob
from sparsp_core.plan.layout import Layout
from sparsp_core.pool.pool import Pool
from sparsp_core.transport.values import is_plain
from sparsp_core.worker import switches

_MOST_BYTES = 4 << 30  # of tensors in one session's patches, which every worker holds beside the weights


class ReplanError(Exception):
    """A model's patches need another layout than the session has."""


def _on_wire(data: bytes, tensors: dict[int, Tensor]) -> dict[str, Any]:
    placed = {number: (tensor.data, not tensor.is_cpu) for number, tensor in tensors.items()}
    return {"data": torch.frombuffer(bytearray(data), dtype=torch.uint8), "tensors": placed}


def of_another_python(pool: Pool) -> frozenset[int]:
    sites = [site for site in pool.sites.values() if site.versions["Python"] != own_versions()["Python"]]
    return frozenset(worker for site in sites for worker in site.workers)


def attention_gains(pool: Pool, model: Model, grid: Grid) -> dict[int, float]:
    """For each worker, how many times as fast attention is with the model's override, if it has one that travels."""
    kernels = map(preferences.as_override, preferences.of(model.patcher).values())
    if not (override := patches.overrides_attention(model.patcher) or next(kernels, None)):
        return {}
    try:
        packed = packing.pack(model, Parcel(options={OVERRIDE: override}))
    except UnfitError:
        return {}  # the first model call says so
    heads, width = model.family.attention_shape(model.network)
    sizes: Args = {"grid": grid, "heads": heads, "width": width, "dtype": model.dtype}
    request = TimeOverride(name=titles.name(override), **_on_wire(packed.data, packed.tensors), **sizes)
    workers = sorted({*pool.everyone} - of_another_python(pool))
    return dict(zip(workers, pool.call(workers, request), strict=True))


class Courier:
    """The patches are pickled for every call, since a wrapper may have changed them. Each new edition is sent once."""

    def __init__(self, pool: Pool, layout: Layout, sparse: bool) -> None:
        self._sparse = sparse
        self._pool, self._layout, self._name = pool, layout, uuid.uuid4().hex
        self._editions: dict[Hashable, int] = {}
        self._tensors: dict[int, tuple[Tensor, int]] = {}  # those that the workers have, with their checksums
        self._digests: list[bytes] = []  # of each edition
        self._carried: dict[int, tuple[Model, Parcel]] = {}

    def _send(self, model: Model, parcel: Parcel) -> int:
        model.fit.pickled = True
        if of_another_python(self._pool).intersection(self._layout.members):
            raise ReplanError
        packed = packing.pack(model, parcel)
        sums = packed.checksums()
        key = (model, packed.data, repr(sorted(sums.items())))
        if key not in self._editions:
            new = {n: t for n, t in packed.tensors.items() if self._tensors.get(n, (0, None))[1] != sums[n]}
            self._tensors |= {n: (tensor, sums[n]) for n, tensor in new.items()}
            if sum(tensor.nbytes for tensor, _ in self._tensors.values()) > _MOST_BYTES:
                raise patches.unfit(parcel.patches, f"holds more than {_MOST_BYTES >> 30} GiB of tensors")
            request = Carry(model=model.key, edition=len(self._editions), **_on_wire(packed.data, new))
            self._pool.call(self._layout.members, request)
            self._digests.append(hashlib.sha256(key[1] + key[2].encode()).digest())
            self._editions[key], self._carried[request.edition] = request.edition, (model, parcel)
        return self._editions[key]

    def _trial(self, model: Model, inputs: Args, patching: Patching) -> list[Problem]:
        """A stage's workers share its layers between them. A layout that splits no call needs no layer tried."""
        (joint,), apart, fit = model.items(inputs, patching, "call"), model.items(inputs, patching, "item"), model.fit
        alone = list({item.branch[0]: item for item in reversed(apart)}.values()) if len(apart) > 1 else []
        rows = {} if fit.together else {apart.index(item): item.inputs for item in alone}
        assert patching.edition is not None
        case = (self._digests[patching.edition], joint.grid, len(rows), fit.whole)
        proven, pending = fit.proven.setdefault(case, set()), []
        for stage, workers in enumerate(self._layout.workers):
            for rank, worker in enumerate(workers):
                request = TryPatches(
                    model=model.key,
                    patching=patching,
                    grid=joint.grid,
                    joint=joint.inputs,
                    alone=rows,
                    layers=list(self._layout.layers(stage)[rank :: len(workers)]) if rows or not fit.whole else [],
                    split=not fit.whole,
                    outside=worker == self._layout.workers[-1][-1],
                    sparse=self._sparse,
                    proven=proven,
                )
                pending.append(self._pool.submit([worker], request))
        answers = [self._pool.wait(request)[0] for request in pending]
        if not (problems := [problem for found, _ in answers for problem in found]):
            proven.update(*(traces for _, traces in answers))
        return problems

    def _adapter_trial(self, model: Model, item: Item) -> Problem | None:
        exchanges: Args = {"exchange": self._layout.exchange, "dense_exchange": self._layout.dense_exchange}
        spread, workers = Spread(item.grid, Pattern(), 1, ()), self._layout.workers
        job = Job(model=model.key, label="trial", workers=workers, spread=spread, first_sparse=None, **exchanges)
        outcomes = self._pool.call([stage[0] for stage in workers], RunJob(job, item.inputs, item.patching, trial=True))
        problems = [problem for outcome in outcomes for problem in outcome.output]
        return min(problems, key=lambda problem: problem.kind == "whole", default=None)

    def _try_adapter(self, model: Model, inputs: Args, inner: bool) -> None:
        """Once for each kind of call, while ComfyUI keeps the model."""
        known, kind = adapters.findings(model.patcher.model), adapters.kind_of_call(inputs)
        if kind in known:
            problem = known[kind]
        else:
            problem = self._adapter_trial(model, model.items(inputs, Patching(switches.read(), None, inner), "item")[0])
            if not problem or problem.kind != "failed":
                known[kind] = problem
        if problem and problem.kind != "whole":
            raise patches.AdapterError(f"This ComfyUI's {model.name} {problem.cause}", NEWER)
        if problem and not model.fit.whole:
            model.fit.keep_tokens_together(f"This ComfyUI's {model.name}", problem.cause)
            raise ReplanError

    def items(
        self, model: Model, inputs: Args, inner: bool = False, objects: Args | None = None, grain: Grain = "item"
    ) -> list[Item]:
        """The call's jobs. It raises if the model or its patches need another layout, or cannot run on the pool."""
        options, parcel = patches.divide(model.patcher, inputs["transformer_options"], model.finder.find(), objects)
        if inner and (around := [hook[2] for hook in parcel.hooks if not hook[0]] or parcel.objects.get("forward")):
            raise patches.unfit([around], "stands around the network, where another node has a wrapper")
        if kept := model.family.host_options(inputs, model.network):
            options |= kept | {SESSION: self._name}
        inputs = {**inputs, "transformer_options": options | model.grafts.options(inputs)}
        if not adapters.is_proven(model.patcher.model, model.adapter):
            if not is_plain(model.family.sendable(inputs)):
                raise UnfitError(f"This ComfyUI's {model.name} is given objects that no worker can have", "")
            if model.adapter:
                self._try_adapter(model, inputs, inner)
        edition = self._send(model, parcel) if parcel else None
        patching = Patching(switches.read() | model.switches, edition, inner)
        items = model.items(inputs, patching, "call" if model.fit.together else grain)
        if not model.adapter:  # it has no layers to try
            return items
        if edition is None or not parcel.patches:
            return items
        call = (items[0].grid, len(items), float(options["sigmas"][0]), tuple(options["cond_or_uncond"]), inner)
        if (case := (self._digests[edition], call, self._sparse)) in model.fit.tried:
            return items
        if problems := self._trial(model, inputs, patching):
            worst = next((problem for problem in problems if problem.kind in ("unfit", "sparse")), problems[0])

            def fails(part: Parcel) -> bool:
                alone = dataclasses.replace(patching, edition=self._send(model, part))
                return any(found.kind == worst.kind for found in self._trial(model, inputs, alone))

            blamed = packing.blamed(parcel, fails)
            model.fit.proven.clear()  # of the patches alone, and of another layout
            model.fit.learn(worst, blamed)
            raise ReplanError
        model.fit.tried.add(case)
        return items

    def learn(self, edition: int, problem: Problem) -> None:
        """From a job that went wrong although its patches had passed their trial."""
        model, parcel = self._carried[edition]
        model.fit.learn(problem, parcel.patches)
