"""Turns model calls into jobs: it places their tokens and keeps the books of the feature cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sparsp_core.attention.patterns import Dynamic
from sparsp_core.attention.placement import owners_by_demand, owners_for
from sparsp_core.attention.routing import Lookahead, Spread
from sparsp_core.attention.settings import Attention
from sparsp_core.attention.tiles import Grid
from sparsp_core.parallel.job import Job, Outcome, PatchError, Patching, RunJob
from sparsp_core.plan.layout import Layout
from sparsp_core.pool.pool import Pending, Pool


@dataclass(frozen=True, eq=False)
class Item:
    """One batch item of a model call. Items of the same `branch` share their entries in the feature cache."""

    inputs: dict[str, Any]
    grid: Grid
    branch: tuple[int, int]
    patching: Patching | None = None


@dataclass(frozen=True)
class Caching:
    """A window's pass `keeps` some latents (the first and their count), or `uses` what the next window kept."""

    window: int
    keeps: tuple[int, int] | None
    uses: bool


class Dispatcher:
    def __init__(self, pool: Pool, layout: Layout, attention: Attention) -> None:
        self._pool, self._layout, self._attention = pool, layout, attention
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

    def submit(
        self, model: str, items: Sequence[Item], sparse: bool, label: str, caching: Caching | None = None
    ) -> list[Pending[Outcome]]:
        lanes, attention, requests = self._layout.lanes_for(len(items)), self._attention, []
        caching = caching or Caching(0, None, False)
        ahead = self._kept.pop(caching.window + 1, {}) if caching.uses else {}
        unread = [f"{caching.window + 1}{branch}" for branch in ahead.keys() - {item.branch for item in items}]
        kept: dict[tuple[int, int], Lookahead] = {}
        if caching.keeps:
            self._kept[caching.window] = kept
        learns = sparse and isinstance(attention.pattern, Dynamic) and self._layout.exchange == "routed"
        for index, item in enumerate(items):
            layout = lanes[index % len(lanes)]
            owners, keep, use = self._owners(item.grid, layout.speeds), None, None
            if caching.keeps and item.branch not in kept:
                kept[item.branch] = Lookahead(item.grid, owners, *caching.keeps)
                keep = (f"{caching.window}{item.branch}", *caching.keeps)
            if item.branch in ahead:
                use = (f"{caching.window + 1}{item.branch}", all(o.branch != item.branch for o in items[index + 1 :]))
            job = Job(
                model=model,
                label=label,
                workers=layout.workers,
                spread=Spread(item.grid, attention.pattern, layout.ranks, owners, ahead.get(item.branch)),
                first_sparse=attention.dense_layers if sparse else None,
                exchange=layout.exchange,
                dense_exchange=layout.dense_exchange,
                keep=keep,
                use=use,
                drop=() if index else tuple(unread),
                observe=learns and layout.ranks > 1 and item.grid not in self._observed,
            )
            requests.append(self._pool.submit(layout.members, RunJob(job, item.inputs, item.patching)))
            if job.observe:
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
