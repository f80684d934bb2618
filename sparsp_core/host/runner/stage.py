"""Runs a job through a worker's layers. The host's own forward does the work, steered by its two hooks."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.cache import FeatureCache
from sparsp_core.host import seams
from sparsp_core.host.families.base import Args, Family
from sparsp_core.host.runner.override import Override, Watch
from sparsp_core.parallel.job import Job, Outcome
from sparsp_core.parallel.rank import Rank
from sparsp_core.worker.feed import Feed
from sparsp_core.worker.link import Link


class _Finished(BaseException):
    """This worker's part of the forward is over."""


class Stage:
    """The other stages' layers are removed from `network`; their hooks never call them."""

    def __init__(self, network: Any, family: Family, own: range) -> None:
        self.network, self.family, self.own = network, family, own
        self.layers = family.layers(network)
        self.watch = Watch()
        family.adopt(network)
        for index, layer in enumerate(self.layers):
            if index not in own:
                for name in layer.modules:
                    parent, _, child = name.rpartition(".")
                    setattr(network.get_submodule(parent), child, torch.nn.Identity())
                continue
            self.watch.follow(network, layer)

    def run(self, job: Job, inputs: Args, link: Link, cache: FeatureCache, feed: Feed) -> Outcome:
        """The model's output, on the last stage's first rank."""
        options = inputs["transformer_options"]
        rank = Rank(job, link, cache, lambda keys, shift: self.family.move_keys(self.network, keys, shift, options))
        run, self.watch.inside = _Run(self, rank, inputs, feed), None
        hooks = {layer.hook: functools.partial(run.hook, index) for index, layer in enumerate(self.layers)}
        steering: Args = {"patches_replace": {"dit": hooks}}
        if not rank.stock:
            steering["optimized_attention_override"] = Override(self.watch, rank, run.forward, lambda: run.layer)
        try:
            output = self.network(**{**inputs, "transformer_options": options | steering})
        except _Finished:
            output = None
        if run.layer != self.own[-1] or not (rank.stock or self.watch.overridden):
            raise RuntimeError(seams.lacking("a layer hook or the attention override for this model"))
        return Outcome(output, rank.demand)


class _Run:
    def __init__(self, stage: Stage, rank: Rank, inputs: Args, feed: Feed) -> None:
        self.stage, self.rank, self.feed = stage, rank, feed
        self.forward = stage.family.forward(stage.network, rank, inputs)
        self.hidden: list[Tensor] = []
        self.layer = -1

    def hook(self, index: int, args: Args, extra: Args) -> Args:
        """The model sees its tokens pass unchanged until the last layer, which hands it the real result."""
        own, rank = self.stage.own, self.rank
        if index == 0:
            self.hidden = self.forward.enter(args)
        if index == own.start > 0:
            self.hidden = rank.take_over()
        if index in own:
            rank.link.check()
            self.layer = index
            with self.feed.layer(index):
                self.hidden = self.forward.layer(index, self.hidden, args, extra["original_block"])
        if index + 1 < own.stop:
            return args
        hidden, self.hidden = self.hidden, []
        if own.stop < len(self.stage.layers):
            rank.hand_over(hidden)
        elif (whole := self.forward.leave(hidden)) is not None:
            return {**args, "img": whole}
        raise _Finished
