"""Sends a model call's patches to the workers, and validates them before the call is sent."""

import collections
import dataclasses
import hashlib
import uuid
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from sparsp_core import backend_flags
from sparsp_core.engine import model as adapters
from sparsp_core.engine.dispatch import Grain, Item, split_call
from sparsp_core.engine.engine import ReplanError
from sparsp_core.engine.model import Model
from sparsp_core.engine.pools import own_versions
from sparsp_core.engine.state_sync import StateSync
from sparsp_core.errors import InputError
from sparsp_core.models.adapter import Args
from sparsp_core.models.mismatch import NEWER, UnfitError
from sparsp_core.models.wan.pose_cache import SESSION
from sparsp_core.patches import network_state, packing, rules, titles
from sparsp_core.patches.observer import Observer
from sparsp_core.patches.patch_set import PatchSet
from sparsp_core.planner.layout import Layout
from sparsp_core.pool.model_requests import CallMethod, Outcome, Patching, Problem, SendPatches, Validate
from sparsp_core.pool.pool import Pending, Pool
from sparsp_core.transport.values import is_plain

_ADAPTER_LAYERS = 2  # of each stage are validated; the second has the first side layer
_MOST_BYTES = 4 << 30  # of tensors in one session's patches, which every worker holds beside the weights


def on_wire(data: bytes, tensors: dict[int, Tensor]) -> dict[str, Any]:
    placed = {number: (tensor.data, not tensor.is_cpu) for number, tensor in tensors.items()}
    return {"data": torch.frombuffer(bytearray(data), dtype=torch.uint8), "tensors": placed}


def of_another_python(pool: Pool) -> frozenset[int]:
    remotes = [remote for remote in pool.remotes.values() if remote.versions["Python"] != own_versions()["Python"]]
    return frozenset(worker for remote in remotes for worker in remote.workers)


class PatchSync:
    """Sends each new version of a patch set once. It pickles them for every call, since a wrapper may change them."""

    def __init__(self, pool: Pool, layout: Layout, sparse: bool) -> None:
        self._sparse = sparse
        self._pool, self._layout, self._name = pool, layout, uuid.uuid4().hex
        self._versions: dict[Hashable, int] = {}
        self._tensors: dict[int, tuple[Tensor, int]] = {}  # those that the workers have, with their checksums
        self._digests: list[bytes] = []  # of each version
        self._sent: dict[int, tuple[Model, PatchSet]] = {}
        self._states: dict[str, StateSync] = collections.defaultdict(lambda: StateSync(pool, layout))  # by model
        self._state_names: tuple[str, ...] = ()  # these two are of the latest call
        self._observer: Observer | None = None

    def _send(self, model: Model, patch_set: PatchSet) -> int:
        model.findings.pickled = True
        if of_another_python(self._pool).intersection(self._layout.members):
            raise ReplanError
        packed = packing.pack(model.patches, patch_set)
        sums = packed.checksums()
        key = (model, packed.data, repr(sorted(sums.items())))
        if key not in self._versions:
            new = {n: t for n, t in packed.tensors.items() if self._tensors.get(n, (0, None))[1] != sums[n]}
            self._tensors |= {n: (tensor, sums[n]) for n, tensor in new.items()}
            if sum(tensor.nbytes for tensor, _ in self._tensors.values()) > _MOST_BYTES:
                raise rules.unfit(patch_set.patches, f"holds more than {_MOST_BYTES >> 30} GiB of tensors")
            request = SendPatches(model=model.key, version=len(self._versions), **on_wire(packed.data, new))
            self._pool.call(self._layout.members, request)
            self._digests.append(hashlib.sha256(key[1] + key[2].encode()).digest())
            self._versions[key], self._sent[request.version] = request.version, (model, patch_set)
        return self._versions[key]

    def _validate(self, model: Model, inputs: Args, patching: Patching) -> list[Problem]:
        """Validates the patches, sharing a stage's layers among its ranks. No layer is tried if no call is split."""
        (joint,), apart, findings = (
            split_call(model, inputs, patching, "call"),
            split_call(model, inputs, patching, "item"),
            model.findings,
        )
        alone = list({item.branch[0]: item for item in reversed(apart)}.values()) if len(apart) > 1 else []
        rows = {} if findings.one_batch else {apart.index(item): item.inputs for item in alone}
        assert patching.version is not None
        case = (self._digests[patching.version], joint.grid, len(rows), findings.whole)
        proven, pending = findings.proven.setdefault(case, set()), []
        for stage, workers in enumerate(self._layout.workers):
            for rank, worker in enumerate(workers):
                request = Validate(
                    model=model.key,
                    patching=patching,
                    grid=joint.grid,
                    joint=joint.inputs,
                    alone=rows,
                    layers=list(self._layout.layers(stage)[rank :: len(workers)]) if rows or not findings.whole else [],
                    split=not findings.whole,
                    outside=worker == self._layout.workers[-1][0 if self._state_names else -1],
                    sparse=self._sparse,
                    proven=proven,
                )
                pending.append(self._pool.submit([worker], request))
        answers = [self._pool.wait(request)[0] for request in pending]
        if not (problems := [problem for found, _ in answers for problem in found]):
            proven.update(*(traces for _, traces in answers))
        return problems

    def _adapter_problem(self, model: Model, item: Item) -> Problem | None:
        assert item.patching
        pending = []
        for stage, (worker, *_) in enumerate(self._layout.workers):
            layers = list(self._layout.layers(stage)[:_ADAPTER_LAYERS])
            request = Validate(
                model=model.key, patching=item.patching, grid=item.grid, joint=item.inputs, layers=layers
            )
            pending.append(self._pool.submit([worker], request))
        problems = [problem for request in pending for problem in self._pool.wait(request)[0][0]]
        return min(problems, key=lambda problem: problem.kind == "whole", default=None)

    def _validate_adapter(self, model: Model, inputs: Args, inner: bool) -> None:
        """Validates the model's adapter, once for each kind of call for as long as ComfyUI keeps the model."""
        known, kind = adapters.adapter_findings(model.patcher.model), adapters.kind_of_call(inputs)
        if kind in known:
            problem = known[kind]
        else:
            problem = self._adapter_problem(
                model, split_call(model, inputs, Patching(backend_flags.read(), None, inner), "item")[0]
            )
            if not problem or problem.kind != "failed":
                known[kind] = problem
        if problem and problem.kind != "whole":
            raise rules.AdapterError(f"This ComfyUI's {model.name} {problem.cause}", NEWER)
        if problem and not model.findings.whole:
            model.findings.keep_tokens_together(f"This ComfyUI's {model.name}", problem.cause)
            raise ReplanError

    def items(
        self, model: Model, inputs: Args, inner: bool = False, objects: Args | None = None, grain: Grain = "item"
    ) -> list[Item]:
        """Syncs a call's patches and cuts it into items. Raises if they need another layout, or cannot use the pool."""
        findings, options = model.findings, inputs["transformer_options"]
        observer = Observer(model.patches, model.layers[-1].hook, options)
        self._observer = observer if observer.exists and findings.observed else None
        if self._observer:
            inputs = inputs | {"transformer_options": observer.taken_from(options)}
        may_observe = observer.exists and findings.observed is None
        try:
            return self._items(model, inputs, inner, objects, grain, may_observe)
        except UnfitError:
            if not may_observe:
                raise
        findings.observed = True
        raise ReplanError

    def _items(
        self, model: Model, inputs: Args, inner: bool, objects: Args | None, grain: Grain, may_observe: bool
    ) -> list[Item]:
        options, patch_set = rules.divide(
            model.patcher, inputs["transformer_options"], model.patches.finder.find(), objects
        )
        if inner and (
            around := [hook[2] for hook in patch_set.hooks if not hook[0]] or patch_set.objects.get("forward")
        ):
            raise rules.unfit([around], "stands around the network, where another node has a wrapper")
        if kept := model.adapter.host_options(inputs, model.network):
            options |= kept | {SESSION: self._name}
        inputs = {**inputs, "transformer_options": options | model.controlnets.options(inputs)}
        if not adapters.is_proven(model.patcher.model, model.adapter_name):
            if not is_plain(model.adapter.sendable(inputs)):
                raise UnfitError(f"This ComfyUI's {model.name} is given objects that no worker can have", "")
            if model.adapter_name:
                self._validate_adapter(model, inputs, inner)
        self._state_names = network_state.names_in(patch_set.objects, model.patches.names) if model.adapter_name else ()
        if self._state_names and not model.findings.stateful:  # it decides for all the branches at once
            model.findings.stateful = True
            raise ReplanError
        version = self._send(model, patch_set) if patch_set else None
        patching = Patching(backend_flags.read() | model.flags, version, inner, bool(self._observer))
        items = split_call(model, inputs, patching, "call" if model.findings.one_batch else grain)
        if not model.adapter_name:  # it has no layers to validate
            return items
        if version is None or not patch_set.patches:
            return items
        runs_layers = self._states[model.key].send(model, self._state_names, items[0]) if self._state_names else True
        if isinstance(runs_layers, Problem):
            model.findings.learn(runs_layers, patch_set.patches)
        if not runs_layers:
            return items
        call = (items[0].grid, len(items), float(options["sigmas"][0]), tuple(options["cond_or_uncond"]), inner)
        if (case := (self._digests[version], call, self._sparse)) in model.findings.tried and not self._state_names:
            return items
        if problems := self._validate(model, inputs, patching):
            worst = next((problem for problem in problems if problem.kind in ("unfit", "sparse")), problems[0])
            if may_observe:
                raise rules.unfit(patch_set.patches, worst.cause)

            def fails(part: PatchSet) -> bool:
                alone = dataclasses.replace(patching, version=self._send(model, part))
                return any(found.kind == worst.kind for found in self._validate(model, inputs, alone))

            blamed = packing.blamed(patch_set, fails)
            model.findings.proven.clear()  # of the patches alone, and of another layout
            model.findings.learn(worst, blamed)
            raise ReplanError
        model.findings.tried.add(case)
        return items

    def after_call(self, model: Model, request: Pending[Outcome]) -> None:
        """Give the patches in ComfyUI's process what the latest call has left for them."""
        findings, name, observer = model.findings, model.adapter.forward.state, self._observer
        for reply in request.replies.values():
            if reply.state is not None:
                self._states[model.key].take(model, reply.state)
            if observer and reply.last_layer is not None:
                result = reply.last_layer.to(model.patcher.load_device)
                if not (findings.observer_tried or observer.only_looks(name, result)):
                    findings.observed = False
                    raise ReplanError
                findings.observer_tried = True
                if not observer.show(name, result):  # it has state by now, so the call cannot be made again
                    findings.observed = False
                    who = titles.titled([observer.patch])
                    raise InputError(f"{who} began to change the last layer's result. Queue again to run on one card.")

    def call(self, model: Model, name: str, args: Any, kwargs: Args, objects: Args | None = None) -> Any:
        """Runs a method of the network, or a module outside its layers, on one worker."""
        patch_set = rules.divide(model.patcher, {}, model.patches.finder.find(), objects)[1]
        version = self._send(model, patch_set) if name in model.patches.modules and patch_set.patches else None
        (result,) = self._pool.call(self._layout.members[:1], CallMethod(model.key, name, args, kwargs, version))
        return _pytree.tree_map_only(Tensor, lambda x: x.to(args[0].device if args else "cpu"), result)

    def learn(self, version: int, problem: Problem) -> None:
        """Records the problem of a model call that went wrong although its patches had passed validation."""
        model, patch_set = self._sent[version]
        model.findings.learn(problem, patch_set.patches)
