"""Sends model calls to the workers: it places their tokens and tracks what the feature cache holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.utils import _pytree

from sparsp_core import limits
from sparsp_core.attention.patterns import Dynamic
from sparsp_core.attention.placement import owners_by_demand, owners_for
from sparsp_core.attention.rank import ModelCall
from sparsp_core.attention.routing import Lookahead, Spread
from sparsp_core.attention.settings import Attention
from sparsp_core.attention.tiles import Grid
from sparsp_core.engine.model import Model
from sparsp_core.models.adapter import Args
from sparsp_core.planner.layout import Layout
from sparsp_core.pool.model_requests import Outcome, PatchError, Patching, RunModelCall
from sparsp_core.pool.pool import Pending, Pool

Grain = Literal["item", "branch", "call"]  # how much of ComfyUI's call one item is


@dataclass(frozen=True, eq=False)
class Item:
    """The part of ComfyUI's batch that is one model call. Items of one `branch` share their feature cache entries."""

    inputs: dict[str, Any]
    grid: Grid
    branch: tuple[int, int]
    patching: Patching | None = None


def batch_of(inputs: Args) -> int:
    return len(inputs["x"] if isinstance(inputs["x"], torch.Tensor) else inputs["x"][0])


def _rows(inputs: Args, rows: slice, count: int) -> Args:
    def cut(x: torch.Tensor) -> torch.Tensor:
        return x[rows] if x.ndim and len(x) == count else x

    return {name: _pytree.tree_map_only(torch.Tensor, cut, value, _is_whole) for name, value in inputs.items()}


def _is_whole(value: Any) -> bool:
    """Whether a value stays uncut. That includes a dict, since what a model is given in one is not by batch item."""
    return type(value) not in (list, tuple)


def split_call(model: Model, inputs: Args, patching: Patching, grain: Grain) -> list[Item]:
    """Cut ComfyUI's call of the network, whose options are plain data, into items."""
    inputs = dict(model.adapter.sendable(inputs))
    options, count = inputs.pop("transformer_options"), batch_of(inputs)
    branches = options.get("cond_or_uncond") or [0]
    grid, items, batch = model.grid(inputs), [], count // len(branches)
    limits.at_most("The number of tokens in a window", grid.tokens, limits.WINDOW_TOKENS, "Use a smaller size.")
    if grain == "call":
        return [Item({**inputs, "transformer_options": options}, grid, (-count, sum(branches)), patching)]
    size = 1 if grain == "item" else batch
    for first in range(0, count, size):
        branch, item = divmod(first, batch)
        own = _rows(inputs, slice(first, first + size), count)
        own["transformer_options"] = {**options, "cond_or_uncond": [branches[branch]]}
        if "uuids" in options:
            own["transformer_options"]["uuids"] = options["uuids"][branch : branch + 1]
        items.append(Item(own, grid, (branches[branch], item), patching))
    return items


def joined(outputs: list[Any], device: torch.device) -> Any:
    """Joins items' outputs into the output of ComfyUI's call of the network."""
    if isinstance(outputs[0], torch.Tensor):
        return torch.cat(outputs).to(device)
    return [torch.cat(streams).to(device) for streams in zip(*outputs, strict=True)]


@dataclass(frozen=True)
class Caching:
    """A pass's use of the feature cache: it `keeps` latents (first, count), or `uses` what the next window kept."""

    window: int
    keeps: tuple[int, int] | None
    uses: bool


class Dispatcher:
    """Submits items as model calls to a layout's lanes, and picks their outputs from the replies.

    While several `shots` of a film submit calls, each call goes to the lane that would finish it first.
    """

    def __init__(self, pool: Pool, layout: Layout, attention: Attention) -> None:
        self._pool, self._layout, self._attention = pool, layout, attention
        self.shots, self._queued = 1, list[tuple[Pending[Outcome], int]]()  # with their tokens
        self._kept: dict[int, dict[tuple[int, int], Lookahead]] = {}
        self._observed: dict[Grid, Pending[Outcome]] = {}
        self._learned: dict[tuple[Grid, tuple[float, ...]], tuple[int, ...]] = {}

    def _owners(self, grid: Grid, speeds: tuple[float, ...]) -> tuple[int, ...]:
        pattern, key = self._attention.pattern, (grid, speeds)
        if key not in self._learned and len(speeds) > 1 and grid in self._observed and self._observed[grid].done:
            assert isinstance(pattern, Dynamic)
            seen = [reply.demand for reply in self._observed[grid].replies.values() if reply.demand is not None]
            self._learned[key] = owners_for(pattern, grid, speeds)
            if seen:
                counts = torch.stack(seen).sum(0)
                self._learned[key] = owners_by_demand(pattern, grid, speeds, counts[:, :-1] / counts[:, -1:])
        return self._learned.get(key) or owners_for(pattern, grid, speeds)

    def _lane(self, items: Sequence[Item], index: int) -> Layout:
        if self.shots == 1:
            lanes = self._layout.lanes_for(len(items))
            return lanes[index % len(lanes)]

        def time_to_finish(lane: Layout) -> float:
            queued = sum(tokens for request, tokens in self._queued if lane.members[0] in request.workers)
            return (queued + items[index].grid.tokens) / sum(lane.speeds)

        return min(self._layout.lanes_for(min(self._layout.lanes, self.shots * len(items))), key=time_to_finish)

    def submit(
        self, model: str, items: Sequence[Item], sparse: bool, label: str, caching: Caching | None = None
    ) -> list[Pending[Outcome]]:
        attention, requests = self._attention, []
        self._queued = [entry for entry in self._queued if not entry[0].done]
        caching = caching or Caching(0, None, False)
        ahead = self._kept.pop(caching.window + 1, {}) if caching.uses else {}
        unread = [f"{caching.window + 1}{branch}" for branch in ahead.keys() - {item.branch for item in items}]
        kept: dict[tuple[int, int], Lookahead] = {}
        if caching.keeps:
            self._kept[caching.window] = kept
        learns = sparse and isinstance(attention.pattern, Dynamic) and self._layout.exchange == "routed"
        for index, item in enumerate(items):
            layout = self._lane(items, index)
            owners, keep, use = self._owners(item.grid, layout.speeds), None, None
            if caching.keeps and item.branch not in kept:
                kept[item.branch] = Lookahead(item.grid, owners, *caching.keeps)
                keep = (f"{caching.window}{item.branch}", *caching.keeps)
            if item.branch in ahead:
                use = (f"{caching.window + 1}{item.branch}", all(o.branch != item.branch for o in items[index + 1 :]))
            model_call = ModelCall(
                model=model,
                label=label,
                workers=layout.workers,
                spread=Spread(item.grid, attention.pattern, layout.ranks, owners, ahead.get(item.branch)),
                first_sparse=attention.dense_layers if sparse else None,
                exchange=layout.exchange,
                dense_exchange=layout.dense_exchange,
                window=caching.window,
                micro_batching=layout.micro_batching,
                keep=keep,
                use=use,
                drop=() if index else tuple(unread),
                observe=learns and layout.ranks > 1 and item.grid not in self._observed,
            )
            requests.append(self._pool.submit(layout.members, RunModelCall(model_call, item.inputs, item.patching)))
            self._queued += [(requests[-1], item.grid.tokens)] * (self.shots > 1)
            if model_call.observe:
                self._observed[item.grid] = requests[-1]
        return requests

    @staticmethod
    def done(requests: Sequence[Pending[Outcome]]) -> bool:
        for request in requests:
            for reply in request.replies.values():
                if reply.problem:
                    raise PatchError(*reply.problem)
        return all(request.done for request in requests)

    @staticmethod
    def output(request: Pending[Outcome]) -> Any:
        return next(reply.output for reply in request.replies.values() if reply.output is not None)
