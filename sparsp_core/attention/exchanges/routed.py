"""Demand-directed routing: queries stay, and each key tile goes from its owner straight to the ranks that need it.

Everything is sent before anything is awaited. With a sparse pattern, the first group of heads starts on the
rank's own keys; the later groups have had that time to arrive.
"""

import torch
from torch import Tensor

from sparsp_core.attention.exchanges.call import Call, joined_heads
from sparsp_core.attention.mask import Kernel, TileMask
from sparsp_core.attention.patterns import Dynamic
from sparsp_core.attention.tiles import joined


def routed(call: Call) -> Tensor:
    groups = call.groups(range(len(call.q)), call.routing.spread.ranks)
    if call.choice and not call.dynamic:
        return joined_heads(_static(call, call.choice.kernel, groups))
    if call.choice and call.dynamic and call.routing.others and not call.all_keys:
        return joined_heads(on_demand(call, call.choice.kernel, call.dynamic, groups))
    return joined_heads(_everything(call, groups))


def _receive(call: Call, owners: list[int]) -> tuple[list[Tensor], list[Tensor]]:
    parts = [call.peers.receive(owner, "kv") for owner in owners]
    return [k for k, _ in parts], [v for _, v in parts]


def _everything(call: Call, groups: list[slice]) -> list[Tensor]:
    routing = call.routing
    for heads in groups if routing.others else ():
        call.peers.send(routing.others, "kv", [call.k[heads], call.v[heads]])
    outs = []
    for heads in groups:
        ks, vs = _receive(call, routing.others)
        ks.insert(routing.rank, call.k[heads])
        vs.insert(routing.rank, call.v[heads])
        if call.choice:
            outs.append(call.attend_dynamic(heads, call.q[heads], routing.own_rows, joined(ks), joined(vs)))
        else:
            outs.append(call.attend_all(heads, call.q[heads], ks, vs))
    return outs


def _static(call: Call, kernel: Kernel, groups: list[slice]) -> list[Tensor]:
    for heads in groups:
        for readers, where in call.routing.outgoing:
            call.peers.send(readers, "kv", [x[heads].index_select(1, where) for x in (call.k, call.v)])
    owners = [transfer.owner for transfer in call.routing.incoming]
    local, remote, both = call.routing.masks
    outs = []
    for heads in groups:
        q, k, v = call.q[heads], call.k[heads], call.v[heads]
        prior = call.attend_shared(heads, q)
        if owners and heads == groups[0]:
            early = kernel(q, k, v, local, prior)
            ks, vs = _receive(call, owners)
            outs.append(kernel(q, joined(ks), joined(vs), remote, early).out)
        else:
            ks, vs = _receive(call, owners)
            outs.append(kernel(q, joined([k, *ks]), joined([v, *vs]), both, prior).out)
    return outs


Places = tuple[Tensor, Tensor]  # the head and the token of each key


def _places(marked: list[Tensor], groups: list[slice]) -> list[list[Places]]:
    """Returns where each mask of [heads, tokens] is set, for each group of heads."""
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
        k, v = _receive_demanded(call, heads, [theirs[group] for theirs in places[len(others) :]])
        outs.append(kernel(q, k, v, TileMask(allowed[group], rows.queries, routing.other_keys), early).out)
    return outs


def _receive_demanded(call: Call, heads: slice, places: list[Places]) -> Tensor:
    """Receives the other ranks' keys and values into their places. What was not asked for is never read, and unset."""
    routing = call.routing
    whole = call.k.new_empty((2, heads.stop - heads.start, routing.other_keys.tokens, call.k.shape[2]))
    parts = whole.split([routing.keys_of[rank].tokens for rank in routing.others], 2)
    for rank, part, (head, token) in zip(routing.others, parts, places, strict=True):
        where = head - heads.start, token
        part[0][where], part[1][where] = call.peers.receive(rank, "kv")
    return whole
