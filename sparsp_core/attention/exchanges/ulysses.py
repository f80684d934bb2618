"""The Ulysses exchange: each rank attends the whole window for some of the heads."""

import itertools

from torch import Tensor

from sparsp_core.attention.exchanges.call import Call, joined_heads
from sparsp_core.attention.tiles import joined
from sparsp_core.planner.cost import share_heads


def ulysses(call: Call) -> Tensor:
    routing, peers, me = call.routing, call.peers, call.routing.rank
    counts = routing.query_counts
    groups = [call.groups(heads, 1) for heads in share_heads(len(call.q), counts)]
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
    return joined_heads(list(itertools.chain(*by_rank)))


def _attend(call: Call, heads: slice, q: Tensor, ks: list[Tensor], vs: list[Tensor]) -> Tensor:
    """Attention on whole sequences, packed rank by rank."""
    if call.choice is None:
        return call.attend_all(heads, q, ks, vs)
    if call.dynamic:
        return call.attend_dynamic(heads, q, call.routing.all_rows, joined(ks), joined(vs))
    return call.choice.kernel(q, joined(ks), joined(vs), call.routing.mask_by_rank, call.attend_shared(heads, q)).out
