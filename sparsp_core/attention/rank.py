"""One worker's part in a model call, whatever the model: its tokens, its attention and its hand-overs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sparsp_core.attention.cache import FeatureCache
from sparsp_core.attention.exchanges.call import Call, Dense
from sparsp_core.attention.exchanges.routed import routed
from sparsp_core.attention.exchanges.ulysses import ulysses
from sparsp_core.attention.exchanges.whole import WholeExchange
from sparsp_core.attention.kernels.choice import KernelChoice, choose
from sparsp_core.attention.mask import Shared
from sparsp_core.attention.patterns import Sol
from sparsp_core.attention.routing import Routing, Spread
from sparsp_core.planner.micro_batches import MicroBatching
from sparsp_core.transport.link import Link, Ranks
from sparsp_core.transport.values import record

record(MicroBatching)


@record
@dataclass(frozen=True, kw_only=True)
class ModelCall:
    """One run of the network on the workers: who takes part, and how they share attention.

    Layers from `first_sparse` on use the spread's pattern. `keep` is an entry to make in the feature cache (its name,
    first latent and count) and `use` one to read (its name, and whether this is the last use); `drop` names entries
    that no model call will read. With `observe`, each worker reports what a dynamic pattern chose.
    """

    model: str
    label: str
    workers: tuple[tuple[int, ...], ...]
    spread: Spread
    first_sparse: int | None
    exchange: str
    dense_exchange: str
    window: int = 0
    micro_batching: MicroBatching = field(default_factory=MicroBatching)
    keep: tuple[str, int, int] | None = None
    use: tuple[str, bool] | None = None
    drop: tuple[str, ...] = ()
    observe: bool = False


_EXCHANGES = {"routed": routed, "ulysses": ulysses}
_routing = functools.lru_cache(maxsize=16)(Routing)


def _around(x: Tensor, start: int, stop: int) -> Tensor:
    """Returns the tokens outside start..stop. Most models have them on one side only, which needs no copy."""
    if stop == x.shape[1]:
        return x[:, :start]
    return torch.cat([x[:, :start], x[:, stop:]], 1) if start else x[:, stop:]


class Rank:
    """One worker's view of a model call, with which an adapter cuts, attends to and gathers its tokens.

    A model's sequences hold the video's tokens among shared ones (text, audio, references), which every rank keeps.
    `before` says how many of those come first. A rank with no video tokens carries a spare one, which nothing attends
    to, because the models cannot take an empty sequence.
    """

    def __init__(
        self, model_call: ModelCall, link: Link, cache: FeatureCache, move: Callable[[Tensor, int], Tensor]
    ) -> None:
        self.model_call, self.link, self.grid = model_call, link, model_call.spread.grid
        self.stage = next(stage for stage, workers in enumerate(model_call.workers) if link.mesh.me in workers)
        self.index = model_call.workers[self.stage].index(link.mesh.me)
        self.routing = _routing(model_call.spread, self.index, link.device)
        self.count = len(self.routing.tokens)
        self.carried = max(1, self.count)
        self.uncut = self.routing.in_raster_order
        self.stock = self.uncut and model_call.first_sparse is None and not model_call.keep and not model_call.use
        self.memos = cache.memos
        self.demand: Tensor | None = None
        self._all_keys: bool | None = None
        self._peers = Ranks(link, model_call.workers[self.stage])
        for name in model_call.drop:
            cache.drop(name)
        self._keep = model_call.keep and cache.writer(model_call.keep[0], self.routing, *model_call.keep[1:])
        self._extend = None
        if model_call.use and model_call.spread.ahead:
            shift = self.grid.latents - model_call.spread.ahead.first
            self._extend = cache.extender(model_call.use[0], lambda k: move(k, shift), model_call.use[1])

    def positions(self, length: int, before: int, on_cpu: bool = False) -> Tensor:
        """Where this rank's tokens lie in a whole sequence."""
        own = self.routing.own if on_cpu else self.routing.tokens
        every = torch.arange(length, device=own.device)
        own = own if self.count else every[:1]
        return torch.cat([every[:before], before + own, every[before + self.grid.tokens :]])

    def cut(self, full: Tensor, dim: int, before: int = 0) -> Tensor:
        """Returns this rank's part of a tensor with an entry for each token, or with one entry for all of them."""
        if self.uncut or full.shape[dim] == 1:
            return full
        return full.index_select(dim, self.positions(full.shape[dim], before))

    def take_over(self) -> list[Tensor]:
        return list(self.link.receive(self.model_call.workers[self.stage - 1][self.index], "hidden", blocked_as="wait"))

    def hand_over(self, hidden: Sequence[Tensor]) -> None:
        self.link.send([self.model_call.workers[self.stage + 1][self.index]], "hidden", hidden)

    def gather(self, part: Tensor, dim: int, before: int) -> Tensor | None:
        """Gathers the whole sequence on the stage's first rank. The others get None."""
        workers = self.model_call.workers[self.stage]
        if self.uncut:
            return part
        own = [self.routing.tokens, part.narrow(dim, before, self.count)]
        if self.index:
            self.link.send(workers[:1], "gather", own)
            return None
        head, _, tail = part.tensor_split([before, before + self.carried], dim)
        video = part.new_empty((*part.shape[:dim], self.grid.tokens, *part.shape[dim + 1 :]))
        for tokens, rows in [own, *(self.link.receive(worker, "gather") for worker in workers[1:])]:
            video.index_copy_(dim, tokens, rows)
        return video if part.shape[dim] == self.carried else torch.cat([head, video, tail], dim)

    def everywhere(self, part: Tensor, latents: int) -> Tensor:
        """All-gathers the video's first `latents`, from each rank's [batch, its tokens of the video, ...]."""
        if self.uncut:
            return part[:, : latents * self.grid.area]
        rows = self.routing.rows_of_latents(0, latents)
        own = [self.routing.tokens[rows], part.index_select(1, rows)]
        self._peers.send(self.routing.others, "everywhere", own)
        found = part.new_empty((len(part), latents * self.grid.area, *part.shape[2:]))
        for tokens, values in [own, *(self._peers.receive(rank, "everywhere") for rank in self.routing.others)]:
            found.index_copy_(1, tokens, values)
        return found

    def _observe(self, allowed: Tensor) -> None:
        count, tiles = len(self.routing.queries), self.routing.own_rows.queries.tiles_here
        query_size, key_size = self.model_call.spread.pattern.tile_sizes(self.grid)
        if self.demand is None:
            self.demand = torch.zeros(count, count + 1, device=allowed.device)  # the last column counts the heads seen
        chosen = allowed[:, :, : count * query_size // key_size : query_size // key_size].sum(0, dtype=torch.float32)
        self.demand.index_add_(0, tiles, torch.nn.functional.pad(chosen, (0, 1), value=len(allowed)))

    def _needs_all_keys(self, choice: KernelChoice) -> bool:
        """Whether any rank's kernel chooses its own tiles. Cards can differ, so they compare once in a model call."""
        if self._all_keys is None:
            others = self.routing.others if isinstance(self.model_call.spread.pattern, Sol) else []
            mine = torch.empty(int(choice.sol is not None), 0)  # a shape can be read without waiting for the card
            self._peers.send(others, "kernel", [mine])
            self._all_keys = any([len(mine), *(len(self._peers.receive(rank, "kernel")[0]) for rank in others)])
        return self._all_keys

    def is_sparse(self, layer: int) -> bool:
        return self.model_call.first_sparse is not None and layer >= self.model_call.first_sparse

    def attend_whole(
        self, qkv: Sequence[Tensor], attend: Callable[..., Tensor], before: int, shared_queries: bool
    ) -> Tensor:
        """Attention on [batch, heads, tokens, width] by a function that must see whole sequences in their own order."""
        exchange = self.whole_exchange(MicroBatching(), qkv[0].shape[1], before, shared_queries)
        self.send_for_whole(exchange, qkv)
        exchange.attend(attend)
        return exchange.result(0)

    def whole_exchange(self, batching: MicroBatching, heads: int, before: int, shared_queries: bool) -> WholeExchange:
        return WholeExchange(self.routing, self._peers, batching, heads, before, shared_queries)

    def send_for_whole(self, exchange: WholeExchange, qkv: Sequence[Tensor]) -> None:
        self.link.meter.counts["ring_bytes"] += len(self.routing.others) * (qkv[1].nbytes + qkv[2].nbytes)
        self.link.meter.sample_memory()
        exchange.add(qkv)

    def attend(
        self,
        qkv: Sequence[Tensor],
        layer: int,
        dense: Dense,
        before: int = 0,
        key_bias: Tensor | None = None,
        guide_bias: Tensor | None = None,
    ) -> Tensor:
        """Self-attention on this rank's [heads, tokens, width], with a `key_bias` for each shared token.

        A `guide_bias` instead weakens both ways between each shared token and the video.
        """
        model_call, spare = self.model_call, self.carried - self.count
        q, k, v = (x[:, before : before + self.count] for x in qkv)
        shared_q, shared_k, shared_v = (_around(x, before, before + self.carried) for x in qkv)
        if self._keep:
            self._keep(k, v)
        if self._extend:
            k, v = self._extend(k, v)
        sparse = self.is_sparse(layer)
        choice = choose(q.device, q.dtype, q.shape[-1], model_call.spread.pattern) if sparse else None
        all_keys = choice is not None and model_call.exchange == "routed" and self._needs_all_keys(choice)
        self.link.meter.counts["ring_bytes"] += (model_call.spread.ranks - 1) * (k.nbytes + v.nbytes)
        self.link.meter.sample_memory()

        def call(bias: Tensor | None) -> Call:
            shared = Shared(shared_k, shared_v, bias) if shared_k.shape[1] else None
            observe = self._observe if model_call.observe else None
            return Call(q, k, v, self.routing, self._peers, dense, choice, shared, all_keys, observe)

        exchange = _EXCHANGES[model_call.exchange if sparse else model_call.dense_exchange]
        started = call(key_bias).start_shared_queries(shared_q, guide_bias) if shared_q.shape[1] else None
        out = exchange(call(key_bias if guide_bias is None else guide_bias))
        if not spare and not started:
            return out
        rest = started() if started else shared_q
        parts = rest[:, :before], out, q.new_zeros(len(q), spare, q.shape[2]), rest[:, before:]
        return torch.cat([part.transpose(0, 1) for part in parts]).transpose(0, 1)  # token by token, like `out`

    def attend_from_shared(self, qkv: Sequence[Tensor], dense: Dense, key_bias: Tensor | None = None) -> Tensor:
        """Cross-attention from queries that every rank has to keys that are spread like the video's."""
        q, k, v = qkv
        everywhere = Shared(k[:, self.carried :], v[:, self.carried :], key_bias) if k.shape[1] > self.carried else None
        call = Call(q, k[:, : self.count], v[:, : self.count], self.routing, self._peers, dense, None, everywhere)
        return call.start_shared_queries(q)()
