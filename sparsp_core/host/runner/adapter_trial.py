"""The trial of an adapter on a model, or a ComfyUI, that it was not written for.

An adapter takes it that the forward hands the same arguments to every layer, does nothing between them, and that a
layer brings tokens together only in self-attention. The first two are watched in a forward that skips the layers, and
the last is tried as for a patch.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from sparsp_core.attention.cache import FeatureCache
from sparsp_core.host.families.base import Args
from sparsp_core.host.families.muted import HEARD
from sparsp_core.host.model.parcel import Parcel
from sparsp_core.host.runner.requests import TryPatches
from sparsp_core.host.runner.stage import Finished, Stage
from sparsp_core.host.runner.trial import Trial
from sparsp_core.parallel.job import Outcome, Patching, Problem, RunJob
from sparsp_core.worker.feed import Feed
from sparsp_core.worker.link import Link
from sparsp_core.worker.out_of_memory import is_out_of_memory

_LAYERS = 2  # of each stage; the second has the first side layer
_BETWEEN = Problem("unfit", "does work between its layers")
_NO_HOOKS = Problem("unfit", "does not offer all its layers to a patch")
_AROUND = Problem("whole", "goes around the attention function")


class AdapterTrial(Trial):
    def __init__(self, stage: Stage, job: RunJob, link: Link, feed: Feed) -> None:
        patching, layers = job.patching or Patching({}), list(stage.own[:_LAYERS])
        sizes: Args = {"grid": job.job.spread.grid, "layers": layers, "split": True, "thorough": True}
        request = TryPatches(model=job.job.model, patching=patching, joint=job.inputs, alone={}, **sizes)
        super().__init__(stage, Parcel(), request, link, feed)
        self._first: dict[str, Args] = {}  # the arguments of the first layer of each kind
        self._trying, self._hooks = False, 0

    def _unchanged(self, kind: str, args: Args) -> bool:
        given = {name: value for name, value in args.items() if name not in ("transformer_options", HEARD)}
        state = self._stage.family.forward.state
        if kind not in self._first:
            self._first[kind] = given | {state: _pytree.tree_map_only(Tensor, torch.clone, given[state])}
        first = self._first[kind]
        pairs = (zip(*map(_pytree.tree_leaves, (given[name], first[name])), strict=True) for name in first)
        return all(a is b or not isinstance(a, Tensor) or a.equal(b) for each in pairs for a, b in each)

    def _outside_hook(self, *_: Any) -> None:
        if not self._trying:
            self._problems.append(_BETWEEN)
            raise Finished

    def _hook(self, row: int | None, index: int, args: Args, extra: Args) -> Args:
        if index != self._hooks or not self._unchanged(self._stage.layers[index].hook[0], args):
            self._problems.append(_BETWEEN)
            raise Finished
        self._hooks, self._trying = index + 1, True
        if not self._problems:
            with contextlib.suppress(Finished):  # the forward goes on, to be watched to its last layer
                super()._hook(row, index, args, extra)
        self._trying = False
        if self._hooks == len(self._stage.layers):
            raise Finished
        return args

    def _output(self, index: int, block: Callable[[Args], Args], row: int | None, tokens: Tensor) -> tuple[Tensor, Any]:
        output, calls = super()._output(index, block, row, tokens)
        if not calls:
            self._problems.append(_AROUND)
        return output, calls

    def run(self) -> list[Problem]:
        """The worst problem comes first. A forward that fails may only have had bad inputs, so that is a kind apart."""
        roots = [self._stage.modules[name] for index in self._stage.own for name in self._stage.layers[index].modules]
        with contextlib.ExitStack() as hooks:
            for module in (module for root in roots for module in root.modules()):
                hooks.enter_context(module.register_forward_pre_hook(self._outside_hook))
            try:
                super().run()
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return [Problem("failed", f"failed with SparSP's adapter ({type(error).__name__})")]
        if self._hooks < len(self._stage.layers):
            self._problems.append(_NO_HOOKS)
        return sorted(self._problems, key=lambda problem: problem.kind != "unfit")


class TriedStage(Stage):
    def run(self, request: RunJob, link: Link, cache: FeatureCache, feed: Feed, parcel: Parcel | None) -> Outcome:
        if request.trial:
            return Outcome(AdapterTrial(self, request, link, feed).run(), None)
        return super().run(request, link, cache, feed, parcel)
