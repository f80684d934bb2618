"""The Ulysses exchange: each rank attends the whole window for some of the heads."""

import itertools

import torch
from torch import Tensor

from sparsp_core.attention.exchanges.call import Call, head_groups, joined
from sparsp_core.attention.mask import TileMask
from sparsp_core.attention.patterns import Dynamic
from sparsp_core.plan.cost import share_heads


def ulysses(call: Call) -> Tensor:
    routing, peers, me = call.routing, call.peers, call.routing.rank
    counts = [int(routing.queries.sizes[tiles].sum()) for tiles in routing.query_tiles]
    groups = [head_groups(heads, sum(counts)) for heads in share_heads(len(call.q), counts)]
    for turn in itertools.zip_longest(*groups):
        for rank in routing.others:
            if (heads := turn[rank]) is not None:
                peers.send([rank], "qkv", [call.q[heads], call.k[heads], call.v[heads]])
    own = []
    for heads in groups[me]:
        mine = (call.q[heads], call.k[heads], call.v[heads])
        qs, ks, vs = zip(*(mine if r == me else peers.receive(r, "qkv") for r in range(len(counts))), strict=True)
        outs = _attend(call, heads, joined(qs), list(ks), list(vs)).split(counts, 1)
        own.append(outs[me])
        for rank in routing.others:
            peers.send([rank], "out", [outs[rank]])
    by_rank = [own if r == me else [peers.receive(r, "out")[0] for _ in groups[r]] for r in range(len(counts))]
    return joined(list(itertools.chain(*by_rank)), 0)


def _attend(call: Call, heads: slice, q: Tensor, ks: list[Tensor], vs: list[Tensor]) -> Tensor:
    """Attention on whole sequences, packed rank by rank."""
    if call.kernel is None:
        return call.attend_all(heads, q, ks, vs)
    routing, pattern = call.routing, call.routing.spread.pattern
    k, v = joined(ks), joined(vs)
    if not isinstance(pattern, Dynamic):
        return call.finish(heads, q, [call.kernel(q, k, v, routing.mask_by_rank)])
    order, rows = torch.cat(routing.key_tiles), routing.rows(torch.cat(routing.query_tiles))
    allowed, rest = pattern.select(q, rows, pattern.summarise(k, v, rows.key_sizes[order])[:, order.argsort()])
    mask = TileMask(allowed, rows.sizes, rows.key_sizes).columns(order)
    return call.finish(heads, q, [rest, call.kernel(q, k, v, mask)])
