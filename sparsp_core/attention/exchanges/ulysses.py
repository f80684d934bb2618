"""The Ulysses exchange: each rank attends the whole window for some of the heads."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsp_core.attention.exchanges.call import Call, Peers, joined_heads
from sparsp_core.attention.tiles import joined
from sparsp_core.planner.cost import heads_per_group, share_heads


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


def whole(
    qkv: Sequence[Tensor],
    tokens: Sequence[Tensor],
    me: int,
    before: int,
    peers: Peers,
    attend: Callable[..., Tensor],
    shared_queries: bool = False,
) -> Tensor:
    """The Ulysses exchange for an `attend` function that must see whole sequences in their own order.

    Tensors are [batch, heads, tokens, width], with this rank's video tokens after `before` shared ones. `tokens` gives
    each rank's places in the video. With `shared_queries`, q has no video tokens.
    """
    counts = [len(each) for each in tokens]
    total, others = sum(counts), [rank for rank in range(len(tokens)) if rank != me]
    size = heads_per_group(total, total, 1, False)
    groups = [
        [slice(first, min(first + size, heads.stop)) for first in range(heads.start, heads.stop, size)]
        for heads in share_heads(qkv[0].shape[1], counts)
    ]
    spread, places = qkv[shared_queries:], [before + each for each in tokens]

    def own(heads: slice) -> list[Tensor]:
        return [x[:, heads, before : before + counts[me]] for x in spread]

    def assembled(x: Tensor, parts: Sequence[Tensor]) -> Tensor:
        after = x[:, :, before + max(1, counts[me]) :]
        full = x.new_empty(len(x), before + total + after.shape[2], x.shape[1], x.shape[3]).transpose(1, 2)
        full[:, :, :before], full[:, :, before + total :] = x[:, :, :before], after
        for where, part in zip(places, parts, strict=True):
            full.index_copy_(2, where, part)
        return full

    def part_of(out: Tensor, rank: int) -> Tensor:
        if shared_queries:
            return out
        every = torch.arange(out.shape[2], device=out.device)
        video = places[rank] if counts[rank] else every[:1]  # a rank with no tokens carries a spare one
        return out.index_select(2, torch.cat([every[:before], video, every[before + total :]]))

    for turn in itertools.zip_longest(*groups):
        for rank in others:
            if turn[rank] is not None:
                peers.send([rank], "qkv", own(turn[rank]))
    outs = []
    for heads in groups[me]:
        parts = zip(*(own(heads) if r == me else peers.receive(r, "qkv") for r in range(len(tokens))), strict=True)
        full = [assembled(x[:, heads], each) for x, each in zip(spread, parts, strict=True)]
        out = attend(*(x[:, heads] for x in qkv[:shared_queries]), *full)
        outs.append(part_of(out, me))
        for rank in others:
            peers.send([rank], "out", [part_of(out, rank)])
    by_rank = [outs if r == me else [peers.receive(r, "out")[0] for _ in groups[r]] for r in range(len(tokens))]
    return torch.cat([out.transpose(1, 2) for out in itertools.chain(*by_rank)], 2).transpose(1, 2)
