"""Runs a job through a worker's layers. The host's own forward does the work, steered by its two hooks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.cache import FeatureCache
from sparsp_core.host import seams
from sparsp_core.host.families.base import Args, Family
from sparsp_core.pool.job import Job
from sparsp_core.pool.link import Link
from sparsp_core.pool.rank import Rank


class _Finished(BaseException):
    """This worker's part of the forward is over."""


class Stage:
    """The other stages' layers are removed from `network`; their hooks never call them."""

    def __init__(self, network: Any, family: Family, own: range) -> None:
        self.network, self.family, self.own = network, family, own
        self.layers = family.layers(network)
        self.inside: str | None = None  # the kind of attention module that is running
        self.overridden = False  # whether the attention override has been seen to work
        family.adopt(network)
        for index, layer in enumerate(self.layers):
            if index not in own:
                for name in layer.modules:
                    parent, _, child = name.rpartition(".")
                    setattr(network.get_submodule(parent), child, torch.nn.Identity())
                continue
            for kind, names in (("self", layer.self_attention), ("from_shared", layer.from_shared)):
                for module in map(network.get_submodule, names):
                    module.register_forward_pre_hook(functools.partial(self._mark, kind))
                    module.register_forward_hook(functools.partial(self._mark, None))

    def _mark(self, kind: str | None, *_: Any) -> None:
        self.inside = kind

    def run(self, job: Job, inputs: Args, link: Link, cache: FeatureCache) -> dict[str, Any]:
        """The model's output, on the last stage's first rank."""
        options = inputs["transformer_options"]
        rank = Rank(job, link, cache, lambda keys, shift: self.family.move_keys(self.network, keys, shift, options))
        run, self.inside = _Run(self, rank, inputs), None
        hooks = {layer.hook: functools.partial(run.hook, index) for index, layer in enumerate(self.layers)}
        steering: Args = {"patches_replace": {"dit": hooks}}
        if not rank.stock:
            steering["optimized_attention_override"] = run.attention
        try:
            output = self.network(**{**inputs, "transformer_options": options | steering})
        except _Finished:
            output = None
        if run.layer != self.own[-1] or not (rank.stock or self.overridden):
            raise RuntimeError(seams.lacking("a layer hook or the attention override for this model"))
        return {"output": output, "demand": rank.demand}


class _Run:
    def __init__(self, stage: Stage, rank: Rank, inputs: Args) -> None:
        self.stage, self.rank = stage, rank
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
            self.hidden = self.forward.layer(index, self.hidden, args, extra["original_block"])
        if index + 1 < own.stop:
            return args
        hidden, self.hidden = self.hidden, []
        if own.stop < len(self.stage.layers):
            rank.hand_over(hidden)
        elif (whole := self.forward.leave(hidden)) is not None:
            return {**args, "img": whole}
        raise _Finished

    def attention(self, stock: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *args: Any, **kw: Any) -> Tensor:
        if self.stage.inside is None:
            return stock(q, k, v, *args, **kw)
        self.stage.overridden = True
        heads, mask, split = args[0] if args else kw.pop("heads"), kw.pop("mask", None), kw.pop("skip_reshape", False)
        stay_split = kw.pop("skip_output_reshape", False)
        qkv = [x[0] if split else x[0].unflatten(1, (heads, -1)).transpose(0, 1) for x in (q, k, v)]

        def dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
            mask = None if bias is None else bias[None, None]
            return stock(
                q[None], k[None], v[None], len(q), mask=mask, skip_reshape=True, skip_output_reshape=True, **kw
            )[0]

        if self.stage.inside == "from_shared":
            out = self.rank.attend_from_shared(qkv, dense)
        else:
            before = self.forward.before
            if mask is not None:  # one value for each key, and zero on the video
                mask = torch.cat([mask.flatten()[:before], mask.flatten()[before + self.rank.carried :]])
            out = self.rank.attend(qkv, self.layer, dense, before, mask, self.forward.guide_bias)
        return out[None] if stay_split else out.transpose(0, 1).flatten(1)[None]
