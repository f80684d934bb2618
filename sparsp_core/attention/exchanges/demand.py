"""Routing for a dynamic pattern: ranks exchange summaries of their key tiles, choose, and then ask head by head.

The size of a message must be known on the CPU, so each rank waits for its card once, to read all the counts.
"""

import torch
from torch import Tensor

from sparsp_core.attention.exchanges.call import Call
from sparsp_core.attention.mask import Kernel, TileMask
from sparsp_core.attention.patterns import Dynamic
from sparsp_core.attention.tiles import joined

Places = tuple[Tensor, Tensor]  # the head and the token of each key


def _places(marked: list[Tensor], groups: list[slice]) -> list[list[Places]]:
    """For each mask of [heads, tokens] and each group of heads, where it is set."""
    found = []
    for mask, counts in zip(marked, torch.stack([mask.sum(1) for mask in marked]).tolist(), strict=True):
        flat = torch.searchsorted(mask.flatten().cumsum(0), torch.arange(sum(counts), device=mask.device), right=True)
        sizes, tokens = [sum(counts[heads]) for heads in groups], max(1, mask.shape[1])
        found.append(list(zip((flat // tokens).split(sizes), (flat % tokens).split(sizes), strict=True)))
    return found


def on_demand(call: Call, kernel: Kernel, pattern: Dynamic, groups: list[slice]) -> list[Tensor]:
    routing, peers = call.routing, call.peers
    others, rows, keys_of = routing.others, routing.own_rows, routing.keys_of
    own = keys_of[routing.rank]
    mine = pattern.summarise(call.k, call.v, own)
    peers.send(others, "summary", [mine])
    by_rank = [mine if r == routing.rank else peers.receive(r, "summary")[0] for r in range(len(keys_of))]
    summaries = joined(by_rank).index_select(1, routing.all_keys.order)
    allowed, pooled = zip(*(pattern.select(call.q[heads], rows, summaries[heads]) for heads in groups), strict=True)
    wanted = joined([mask.any(1) for mask in allowed], 0)
    requests = [wanted.index_select(1, keys_of[rank].tiles_here) for rank in others]
    for rank, request in zip(others, requests, strict=True):
        peers.send([rank], "request", [request])
    asked = [peers.receive(rank, "request")[0].index_select(1, own.place_of_token) for rank in others]
    coming = [tiles.index_select(1, keys_of[r].place_of_token) for r, tiles in zip(others, requests, strict=True)]
    places = _places([*asked, *coming], groups)
    for group in range(len(groups)):
        for rank, theirs in zip(others, places, strict=False):
            peers.send([rank], "kv", [call.k[theirs[group]], call.v[theirs[group]]])
    outs = []
    for group, heads in enumerate(groups):
        if call.observe:
            call.observe(allowed[group])
        q, local = call.q[heads], TileMask(allowed[group], rows.queries, own, pooled[group])
        early = kernel(q, call.k[heads], call.v[heads], local, call.attend_shared(heads, q))
        k, v = _receive(call, heads, [theirs[group] for theirs in places[len(others) :]])
        outs.append(kernel(q, k, v, TileMask(allowed[group], rows.queries, routing.other_keys), early).out)
    return outs


def _receive(call: Call, heads: slice, places: list[Places]) -> Tensor:
    """The others' keys and values, put back in their places. What was not asked for is never read, and left unset."""
    routing = call.routing
    whole = call.k.new_empty((2, heads.stop - heads.start, routing.other_keys.tokens, call.k.shape[2]))
    parts = whole.split([routing.keys_of[rank].tokens for rank in routing.others], 2)
    for rank, part, (head, token) in zip(routing.others, parts, places, strict=True):
        where = head - heads.start, token
        part[0][where], part[1][where] = call.peers.receive(rank, "kv")
    return whole
