"""Demand-directed routing: queries stay, and each key tile goes from its owner straight to the ranks that need it.

Everything is sent before anything is awaited. With a sparse pattern, the first group of heads starts on the
rank's own keys; the later groups have had that time to arrive.
"""

import torch
from torch import Tensor

from sparsp_core.attention.exchanges.call import Call, head_groups, joined
from sparsp_core.attention.mask import Kernel, TileMask
from sparsp_core.attention.patterns import Dynamic


def routed(call: Call) -> Tensor:
    spread = call.routing.spread
    groups = head_groups(range(len(call.q)), spread.grid.tokens // spread.ranks)
    if call.kernel is None:
        outs = _dense(call, groups if spread.ranks > 1 else [slice(None)])
    elif isinstance(spread.pattern, Dynamic):
        outs = _dynamic(call, call.kernel, spread.pattern, groups)
    else:
        outs = _static(call, call.kernel, groups)
    return joined(outs, 0)


def _receive(call: Call, owners: list[int]) -> tuple[list[Tensor], list[Tensor]]:
    parts = [call.peers.receive(owner, "kv") for owner in owners]
    return [k for k, _ in parts], [v for _, v in parts]


def _dense(call: Call, groups: list[slice]) -> list[Tensor]:
    others = call.routing.others
    for heads in groups if others else ():
        call.peers.send(others, "kv", [call.k[heads], call.v[heads]])
    outs = []
    for heads in groups:
        ks, vs = _receive(call, others)
        outs.append(call.attend_all(heads, call.q[heads], [call.k[heads], *ks], [call.v[heads], *vs]))
    return outs


def _static(call: Call, kernel: Kernel, groups: list[slice]) -> list[Tensor]:
    for heads in groups:
        for readers, where in call.routing.outgoing:
            call.peers.send(readers, "kv", [x[heads].index_select(1, where) for x in (call.k, call.v)])
    owners = [parcel.owner for parcel in call.routing.incoming]
    local, remote, both = call.routing.masks
    outs = []
    for heads in groups:
        q, k, v = call.q[heads], call.k[heads], call.v[heads]
        if owners and heads == groups[0]:
            early = kernel(q, k, v, local)
            ks, vs = _receive(call, owners)
            parts = [early, kernel(q, joined(ks), joined(vs), remote)]
        else:
            ks, vs = _receive(call, owners)
            parts = [kernel(q, joined([k, *ks]), joined([v, *vs]), both)]
        outs.append(call.finish(heads, q, parts))
    return outs


def _tokens(wanted: Tensor, sizes: Tensor) -> Tensor:
    """[heads, tiles] to [heads, tokens]."""
    return wanted.repeat_interleave(sizes.to(wanted.device), dim=1, output_size=int(sizes.sum()))


def _dynamic(call: Call, kernel: Kernel, pattern: Dynamic, groups: list[slice]) -> list[Tensor]:
    routing, peers = call.routing, call.peers
    me, others = routing.rank, routing.others
    mine = pattern.summarise(call.k, call.v, routing.key_sizes[me])
    peers.send(others, "summary", [mine])
    # Key tiles lie in this order from here on: this rank's, then each other rank's.
    order = torch.cat([routing.key_tiles[rank] for rank in (me, *others)])
    summaries = joined([mine, *(peers.receive(rank, "summary")[0] for rank in others)])[:, order.argsort()]
    rows = routing.rows(routing.query_tiles[me])
    chosen = [pattern.select(call.q[heads], rows, summaries[heads]) for heads in groups]
    wanted = torch.cat([allowed.any(1) for allowed, _ in chosen])
    for rank in others:
        peers.send([rank], "request", [wanted[:, routing.key_tiles[rank]]])
    asked = {rank: _tokens(peers.receive(rank, "request")[0], routing.key_sizes[me]) for rank in others}
    for heads in groups:
        for rank in others:
            peers.send([rank], "kv", [x[heads][asked[rank][heads]] for x in (call.k, call.v)])
    local = len(routing.key_tiles[me])
    outs = []
    for heads, (allowed, rest) in zip(groups, chosen, strict=True):
        if call.observe:
            call.observe(rows.tiles, allowed)
        q, mask = call.q[heads], TileMask(allowed, rows.sizes, rows.key_sizes).columns(order)
        parts = [rest, kernel(q, call.k[heads], call.v[heads], mask.columns(slice(local)))]
        if others:
            arrived = _receive(call, others)
            filled = [_tokens(wanted[heads][:, routing.key_tiles[rank]], routing.key_sizes[rank]) for rank in others]
            k, v = (joined([_unpack(x, where) for x, where in zip(xs, filled, strict=True)]) for xs in arrived)
            parts.append(kernel(q, k, v, mask.columns(slice(local, None))))
        outs.append(call.finish(heads, q, parts))
    return outs


def _unpack(packed: Tensor, filled: Tensor) -> Tensor:
    """Put requested tokens back in their places. The rest is never read, so it is left unset."""
    whole = packed.new_empty((*filled.shape, packed.shape[-1]))
    whole[filled] = packed
    return whole
