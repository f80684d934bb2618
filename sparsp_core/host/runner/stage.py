"""Runs a job through a worker's layers. The host's own forward does the work, steered by its two hooks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.cache import FeatureCache
from sparsp_core.host import seams, sides
from sparsp_core.host.families.base import Args, Family
from sparsp_core.host.families.muted import HEARD
from sparsp_core.host.model.parcel import OVERRIDE, Parcel
from sparsp_core.host.runner.override import Override, Watch
from sparsp_core.parallel.job import Outcome, RunJob
from sparsp_core.parallel.rank import Rank
from sparsp_core.worker.feed import Feed
from sparsp_core.worker.link import Link


class Finished(BaseException):
    """This worker's part of the forward is over."""


class AroundError(Exception):
    """A patch computed a self-attention without the exchange, so on this rank's tokens only."""


def composed(parcel: Parcel | None, hook: tuple[str, int], extra: Args) -> Callable[[Args], Args]:
    """A layer, or the patch that the workflow has put in its place."""
    patch = parcel.options.get("patches_replace", {}).get("dit", {}).get(hook) if parcel else None
    return (lambda args: patch(args, extra)) if patch else extra["original_block"]


class Stage:
    """The other stages' layers are removed from `network`; their hooks never call them."""

    def __init__(self, network: Any, family: Family, own: range) -> None:
        self.network, self.family, self.own = network, family, own
        self.layers = sides.layers_of(family, network)
        self.watch = Watch()
        self.modules = dict(network.named_modules(remove_duplicate=False))  # those that are removed too
        self.absent = torch.nn.Identity()  # in their place
        self._override: Override | None = None
        for index, layer in enumerate(self.layers):
            if index not in own:
                for name in layer.modules:
                    parent, _, child = name.rpartition(".")
                    setattr(self.modules[parent], child, self.absent)
                continue
            self.watch.follow(network, layer)
        network.heard = {}
        family.adopt(network, self.modules)

    def _attend(self, *args: Any, **kw: Any) -> Tensor:
        assert self._override
        return self._override(*args, **kw)

    @functools.cached_property
    def _attend_outside_graph(self) -> Any:
        """It is the same function in every job, or compiled layers would be compiled again for each."""
        return torch.compiler.disable(self._attend)

    def call(self, inputs: Args, hook: Callable[..., Args], parcel: Parcel | None, inner: bool, more: Args) -> Any:
        """The network's forward, with `hook` in the place of every layer."""
        options = inputs["transformer_options"] | (parcel.options if parcel else {}) | more
        heard = self.network.heard

        def informed(index: int, args: Args, extra: Args) -> Args:
            args = {"transformer_options": options} | args
            return hook(index, args | {HEARD: dict(heard)} if heard else args, extra)

        hooks = {layer.hook: functools.partial(informed, index) for index, layer in enumerate(self.layers)}
        options["patches_replace"] = options.get("patches_replace", {}) | {"dit": hooks}
        self.watch.inside = None
        try:
            return (self.network._forward if inner else self.network)(
                **self.family.received(inputs) | {"transformer_options": options}
            )
        finally:
            heard.clear()
            hooks.clear()  # they and the options refer to each other, which would keep the job's tensors on the card

    def run(self, request: RunJob, link: Link, cache: FeatureCache, feed: Feed, parcel: Parcel | None) -> Outcome:
        """The model's output, on the last stage's first rank."""
        inputs, options = request.inputs, request.inputs["transformer_options"]
        move = self.family.move_keys
        rank = Rank(request.job, link, cache, lambda keys, shift: move(self.network, keys, shift, options))
        run, steering = _Run(self, rank, inputs, feed, parcel), {}
        if parcel or not rank.stock or run.forward.attends:
            user = parcel.options.get(OVERRIDE) if parcel else None
            self._override = Override(self.watch, rank, run.forward, lambda: run.layer, user)
            steering[OVERRIDE] = self._attend_outside_graph if parcel and parcel.compiling else self._attend
        try:
            output = self.call(inputs, run.hook, parcel, bool(request.patching and request.patching.inner), steering)
        except Finished:
            output = None
        finally:
            self._override = None
        if run.layer != self.own[-1] or not (parcel or rank.stock or self.watch.overridden):
            raise RuntimeError(seams.lacking("a layer hook or the attention override for this model"))
        return Outcome(output, rank.demand)


class _Run:
    def __init__(self, stage: Stage, rank: Rank, inputs: Args, feed: Feed, parcel: Parcel | None) -> None:
        self.stage, self.rank, self.feed, self.parcel = stage, rank, feed, parcel
        self.forward = stage.family.forward(stage.network, rank, inputs)
        self.hidden: list[Tensor] = []
        self.layer = -1
        self.sides = [
            sides.kind_of(name).forward(self.forward, stage.network.sides[name], values)
            for name, values in inputs["transformer_options"].get(sides.VALUES, {}).items()
        ]

    def _take_over(self) -> None:
        """Each side network's stream comes last, and is an empty tensor where it has ended."""
        self.hidden = self.rank.take_over()
        for side in reversed(self.sides):
            stream = self.hidden.pop()
            side.stream = stream if stream.numel() else None

    def hook(self, index: int, args: Args, extra: Args) -> Args:
        """The model sees its tokens pass unchanged until the last layer, which hands it the real result."""
        own, rank, watch = self.stage.own, self.rank, self.stage.watch
        if index == 0:
            self.hidden = self.forward.enter(args)
            for side in self.sides:
                side.enter(args)
        if index == own.start > 0:
            self._take_over()
        if index in own:
            rank.link.check()
            self.layer, watch.entered, watch.overridden = index, False, False
            with self.feed.layer(index):
                block = composed(self.parcel, self.stage.layers[index].hook, extra)
                for side in self.sides:
                    block = functools.partial(side.layer, index, block)
                self.hidden = self.forward.layer(index, self.hidden, args, block)
            if self.parcel and watch.entered and not (watch.overridden or rank.stock):
                raise AroundError
        if index + 1 < own.stop:
            return args
        hidden, self.hidden = self.hidden, []
        if own.stop < len(self.stage.layers):
            rank.hand_over([*hidden, *(torch.empty(0) if s.stream is None else s.stream for s in self.sides)])
        elif (whole := self.forward.leave(hidden)) is not None:
            return {**args, self.forward.state: whole}
        raise Finished
