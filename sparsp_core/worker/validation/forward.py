"""Validates what a network does outside its layers, in forwards that skip them.

On the pool, a forward hands every layer the same tokens, gets a result from the last one only, and has one branch.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from sparsp_core.models.adapter import Args
from sparsp_core.models.argument_capture import CAPTURED
from sparsp_core.patches.patch_set import PatchSet
from sparsp_core.patches.validate import BRANCHES, across_sizes, at_one_size, distance, others_changed
from sparsp_core.pool.model_requests import Problem, Validate
from sparsp_core.worker.applied_patches import AppliedPatches
from sparsp_core.worker.stage import Finished, Stage
from sparsp_core.worker.validation.trace import Trace

Layer = Callable[[Tensor, bool], Tensor]

BETWEEN = Problem("unfit", "does work between its layers")
_NO_HOOKS = Problem("unfit", "does not offer all its layers to a patch")


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(nested) if isinstance(leaf, Tensor)]


def _noise_like(x: Tensor) -> Tensor:
    return torch.randn(x.shape[-1], generator=torch.Generator().manual_seed(0)).to(x).expand_as(x).clone()


class DryForward:
    """A forward, run on construction, in which `layer(tokens, is_last)` takes the place of each layer."""

    def __init__(
        self, stage: Stage, inputs: Args, patch_set: PatchSet | None, inner: bool, layer: Layer = lambda x, last: x
    ) -> None:
        self._stage, self._layer, self._hooks = stage, layer, 0
        self._expected: dict[str, Args] = {}  # by the kind of layer
        self.problem: Problem | None = None
        self.entered: list[Tensor] = []
        self.output: list[Tensor] = []
        self.state: list[Tensor] = []
        roots = [stage.modules[name] for layer in stage.layers for name in layer.modules]
        with contextlib.ExitStack() as hooks, contextlib.suppress(Finished):
            for module in {module for root in (*roots, stage.absent) for module in root.modules()}:
                hooks.enter_context(module.register_forward_pre_hook(self._between))
            self.output = _tensors(stage.call(inputs, self._hook, patch_set, inner, {}))
            left = _pytree.tree_leaves(stage.state.after)
            self.state = [torch.as_tensor(each) for each in left if isinstance(each, Tensor | int | float)]
            self.problem = _NO_HOOKS if self._hooks < len(stage.layers) else None

    def _between(self, *_: Any) -> None:
        self.problem = BETWEEN
        raise Finished

    def _hook(self, index: int, args: Args, extra: Args) -> Args:
        state, kind = self._stage.adapter.forward.state, self._stage.layers[index].hook[0]
        given = {name: value for name, value in args.items() if name not in ("transformer_options", CAPTURED)}
        expected = self._expected.setdefault(kind, given)
        pairs = zip(_tensors(given), _tensors(expected), strict=True)
        if index != self._hooks or not all(a is b or a.equal(b) for a, b in pairs):
            self._between()
        self._hooks = index + 1
        self.entered = self.entered or [x.clone() for x in _tensors(given)]
        last = self._hooks == len(self._stage.layers)
        result = _pytree.tree_map_only(Tensor, lambda x: self._layer(x, last), given[state])
        expected[state] = _pytree.tree_map_only(Tensor, torch.clone, result)
        return args | {state: result}


def way_through_layers(stage: Stage, inputs: Args, patch_set: PatchSet | None, inner: bool) -> Problem | None:
    """Returns a problem unless the network's output and state rest on the last layer's result alone."""
    still = DryForward(stage, inputs, patch_set, inner, lambda x, last: _noise_like(x) if last else x)
    moving = DryForward(stage, inputs, patch_set, inner, lambda x, last: _noise_like(x) if last else x.roll(1, -1))
    if problem := still.problem or moving.problem:
        return problem
    moved = distance(moving.output + moving.state, still.output + still.state)
    return None if moved <= at_one_size(still.output[0]) else BETWEEN


def _branches(stage: Stage, joint: Args, alone: Mapping[int, Args], patch_set: PatchSet, inner: bool) -> Problem | None:
    """Returns a problem if a row enters the layers or leaves the network changed when others change or are missing."""
    batch = len(_tensors(joint["x"])[0])

    def of_row(inputs: Args, row: int, rows: int) -> list[Tensor]:
        forward = DryForward(stage, inputs, patch_set, inner)
        found = [x for x in (*forward.entered, *forward.output) if x.is_floating_point() and x.ndim]
        return [x[row : row + 1] if len(x) == rows else x for x in found]

    def changed(row: int) -> Args:
        given = {name: joint[name] for name in ("x", "context")}
        return joint | _pytree.tree_map_only(Tensor, lambda x: others_changed(x, row, 0), given)

    for row, own in alone.items():
        expected = of_row(changed(row), row, batch)
        if distance(of_row(joint, row, batch), expected) > at_one_size(expected[0]):
            return BRANCHES
        if distance(of_row(own, 0, 1), expected) > across_sizes(expected[0]):
            return BRANCHES
    return None


def of_patches(stage: Stage, patches: AppliedPatches, request: Validate) -> Problem | None:
    patch_set, inner = patches.patch_set, request.patching.inner
    with Trace(patches.code) as ran_outside:
        problem = DryForward(stage, request.joint, patch_set, inner).problem
    if problem or not ran_outside:
        return problem
    return way_through_layers(stage, request.joint, patch_set, inner) or _branches(
        stage, request.joint, request.alone, patch_set, inner
    )
