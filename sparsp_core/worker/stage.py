"""Runs a model call through a worker's layers, in ComfyUI's own forward with layer hooks and an attention override."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsp_core import comfy_compat
from sparsp_core.attention.cache import FeatureCache
from sparsp_core.attention.rank import Rank
from sparsp_core.models import registry
from sparsp_core.models.adapter import OVERRIDE, Args, Forward, ModelAdapter
from sparsp_core.models.argument_capture import CAPTURED
from sparsp_core.models.minimax import block_sparse
from sparsp_core.patches import validate
from sparsp_core.patches.kernels import KERNEL
from sparsp_core.patches.patch_set import PatchSet, layer_patch
from sparsp_core.pool.model_requests import Outcome, RunModelCall
from sparsp_core.transport.link import Link
from sparsp_core.weights.prefetch import Prefetcher
from sparsp_core.worker.micro_batches import MicroBatches
from sparsp_core.worker.network_state import NetworkState
from sparsp_core.worker.override import AttentionWatch, Override


class Finished(BaseException):
    """This worker's part of the forward is over."""


class AroundError(Exception):
    """A patch computed a self-attention without the exchange, so on this rank's tokens only."""


def patch_of(patch_set: PatchSet | None, hook: tuple[str, int]) -> Any:
    """Returns the patch that the workflow has put in a layer's place, or None."""
    return layer_patch(patch_set.options, hook) if patch_set else None


def composed(patch: Any, extra: Args, forward: Forward) -> Callable[[Args], Args]:
    """Returns a layer for this forward's tokens, with its patch if it has one."""
    return forward.patched(patch, extra) if patch else extra["original_block"]


class Stage:
    """A network with only this stage's layers. The other stages' are removed, and their hooks never call them."""

    def __init__(self, network: Any, adapter: ModelAdapter, own: range) -> None:
        self.network, self.adapter, self.own = network, adapter, own
        self.layers = registry.layers_of(adapter, network)
        self.watch, self.state = AttentionWatch(), NetworkState()
        self.modules = dict(network.named_modules(remove_duplicate=False))  # those that are removed too
        self.absent = torch.nn.Identity()  # in their place
        self._override: Callable[..., Tensor] | None = None
        for index, layer in enumerate(self.layers):
            if index not in own:
                for name in layer.modules:
                    parent, _, child = name.rpartition(".")
                    setattr(self.modules[parent], child, self.absent)
                continue
            self.watch.follow(network, layer)
        network.captured = {}
        adapter.adopt(network, self.modules)

    def _attend(self, *args: Any, **kw: Any) -> Tensor:
        assert self._override
        return self._override(*args, **kw)

    @functools.cached_property
    def _attend_outside_graph(self) -> Any:
        """The override for compiled layers. It is the same function in every call, or they would be compiled again."""
        return torch.compiler.disable(self._attend)

    def _with_options(self, index: int, block: Callable[[Args], Args], args: Args) -> Args:
        """Runs a layer for a pack's own forward, which may give it no options.

        It then gets those that lead to the exchange. As in stock, the user's attention override does not reach it.
        """
        steering = {name: each for name, each in args["transformer_options"].items() if name == OVERRIDE}

        def given(_: Any, positional: tuple[Any, ...], named: Args) -> tuple[tuple[Any, ...], Args]:
            has_options = any(isinstance(each, dict) for each in positional)
            return positional, named if has_options else {"transformer_options": steering | {KERNEL: None}} | named

        with self.modules[self.layers[index].modules[0]].register_forward_pre_hook(given, with_kwargs=True):
            return block(args)

    def call(self, inputs: Args, hook: Callable[..., Args], patch_set: PatchSet | None, inner: bool, more: Args) -> Any:
        """Runs the network's forward, with `hook` in the place of every layer."""
        options = inputs["transformer_options"] | (patch_set.options if patch_set else {}) | more
        captured = self.network.captured

        def informed(index: int, args: Args, extra: Args) -> Args:
            args = {"transformer_options": options} | args
            if self.state.names:
                extra = extra | {
                    "original_block": functools.partial(self._with_options, index, extra["original_block"])
                }
            return hook(index, args | {CAPTURED: dict(captured)} if captured else args, extra)

        hooks = {layer.hook: functools.partial(informed, index) for index, layer in enumerate(self.layers)}
        options["patches_replace"] = options.get("patches_replace", {}) | {"dit": hooks}
        self.watch.inside = None
        try:
            with self.state.in_place(self.network):
                forward = self.network._forward if inner else self.network
                return forward(**self.adapter.received(inputs) | {"transformer_options": options})
        finally:
            captured.clear()
            hooks.clear()  # they and the options refer to each other, which would keep the call's tensors on the card

    def run(
        self, request: RunModelCall, link: Link, cache: FeatureCache, prefetcher: Prefetcher, patch_set: PatchSet | None
    ) -> Outcome:
        """Runs this rank's part of a model call. Only the last stage's first rank returns the model's output."""
        inputs, options = request.inputs, request.inputs["transformer_options"]
        move = self.adapter.move_keys
        rank = Rank(request.model_call, link, cache, lambda keys, shift: move(self.network, keys, shift, options))
        run, steering = _StageForward(self, rank, inputs, prefetcher, patch_set), {}
        run.observed = bool(request.patching and request.patching.observed)
        if patch_set or not rank.stock or run.forward.attends:
            self._override = run.override
            steering[OVERRIDE] = self._attend_outside_graph if patch_set and patch_set.compiling else self._attend
        try:
            output = self.call(inputs, run.hook, patch_set, bool(request.patching and request.patching.inner), steering)
        except Finished:
            output = None
        finally:
            self._override = None
            run.close()
        if self.state.names and run.layer in (-1, self.own[-1]):  # a step cache may skip them all
            finishes = link.mesh.me == request.model_call.workers[-1][0]
            return Outcome(output, rank.demand, state=self.state.outgoing()) if finishes else Outcome(None, rank.demand)
        if run.layer != self.own[-1] or not (patch_set or rank.stock or self.watch.overridden):
            raise RuntimeError(comfy_compat.lacking("a layer hook or the attention override for this model"))
        return Outcome(output, rank.demand, last_layer=run.result)


class _StageForward:
    def __init__(
        self, stage: Stage, rank: Rank, inputs: Args, prefetcher: Prefetcher, patch_set: PatchSet | None
    ) -> None:
        self.stage, self.rank, self.prefetcher, self.patch_set = stage, rank, prefetcher, patch_set
        self.forward = stage.adapter.forward(stage.network, rank, inputs)
        self.hidden: list[Tensor] = []
        self.layer = -1
        self.observed, self.result = False, None  # whether to keep the last layer's result, and that result
        self._user = patch_set.options.get(OVERRIDE) if patch_set else None
        self._batches: MicroBatches | None = None
        self.controlnets = [
            registry.controlnet_kind(name).forward(self.forward, stage.network.sides[name], values)
            for name, values in inputs["transformer_options"].get(registry.CONTROLNET_VALUES, {}).items()
        ]

    def override(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._batches:
            return self._batches.override(*args, **kwargs)
        return Override(self.stage.watch, self.rank, self.forward, lambda: self.layer, self._user)(*args, **kwargs)

    def close(self) -> None:
        if self._batches:
            self._batches.close()

    @property
    def _takes_micro_batches(self) -> bool:
        """Whether this call runs in micro-batches. Every rank finds the same."""
        call, forward, counts = self.rank.model_call, self.forward, self.rank.routing.query_counts
        plain = call.first_sparse is None and not (call.keep or call.use or self.controlnets or forward.attends)
        allowed = plain and forward.guide_bias is None and (not self.patch_set or self.patch_set.only_attention)
        return allowed and len(counts) > 1 and 1 < call.micro_batching.count <= min(counts)

    def _layer(self, index: int, args: Args, extra: Args) -> None:
        watch, patch = self.stage.watch, patch_of(self.patch_set, self.stage.layers[index].hook)
        self.rank.link.check()
        self.layer, watch.entered, watch.overridden = index, False, False
        if self._batches:
            self._batches.layer(index, args, functools.partial(composed, patch, extra))
        else:
            block = composed(patch, extra, self.forward)
            for controlnet in self.controlnets:
                block = functools.partial(controlnet.layer, index, block)
            with self.prefetcher.layer(index):
                self.hidden = self.forward.layer(index, self.hidden, args, block)
        if (
            self.patch_set
            and watch.entered
            and not (watch.overridden or self.rank.stock or block_sparse.recognises(patch))
        ):
            raise AroundError

    def _take_over(self) -> None:
        """Receives the previous stage's state. Each ControlNet's stream comes last, and is empty where it has ended."""
        self.hidden = self.rank.take_over()
        for controlnet in reversed(self.controlnets):
            stream = self.hidden.pop()
            controlnet.stream = stream if stream.numel() else None

    def hook(self, index: int, args: Args, extra: Args) -> Args:
        """Runs a layer if it is this stage's. The model sees its tokens unchanged until the last gives the result."""
        own, rank = self.stage.own, self.rank
        if index == 0:
            self.hidden = self.forward.enter(args)
            for controlnet in self.controlnets:
                controlnet.enter(args)
            if self._takes_micro_batches:
                self._batches = MicroBatches(self.forward, args, self.stage.watch, self.prefetcher, self._user)
            rank.link.meter.counts["micro_batches"] = rank.model_call.micro_batching.count if self._batches else 1
        if index == own.start > 0:
            self._take_over()
        if index == own.start and self._batches:
            self._batches.divide(self.hidden)
            self.hidden = []
        if index in own:
            self._layer(index, args, extra)
        if index + 1 < own.stop:
            return args
        hidden, self.hidden = self._batches.joined() if self._batches else self.hidden, []
        if own.stop < len(self.stage.layers):
            rank.hand_over([*hidden, *(torch.empty(0) if s.stream is None else s.stream for s in self.controlnets)])
        elif (whole := self.forward.leave(hidden)) is not None:
            self.result = whole.clone() if self.observed else None  # the head may work in place
            return {**args, self.forward.state: whole}
        raise Finished


class WholeStage(Stage):
    """The only stage of a network that has no adapter, and so cannot be divided."""

    def run(
        self, request: RunModelCall, link: Link, cache: FeatureCache, prefetcher: Prefetcher, patch_set: PatchSet | None
    ) -> Outcome:
        """Run the whole network. A failure is a `Problem` in the output's place, since no peer waits for it."""
        options = request.inputs["transformer_options"] | (patch_set.options if patch_set else {})
        forward = self.network._forward if request.patching and request.patching.inner else self.network
        with prefetcher.layer(0):
            try:
                return Outcome(forward(**request.inputs | {"transformer_options": options}), None)
            except Exception as error:
                return Outcome(validate.failure("unfit", error), None)
