"""Ulysses for an attention function that is not ours: it sees each head's sequence as it would on one card."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsp_core.attention.exchanges.call import Peers
from sparsp_core.plan.cost import share_heads
from sparsp_core.plan.groups import heads_per_group


def whole(
    qkv: Sequence[Tensor],
    tokens: Sequence[Tensor],
    me: int,
    before: int,
    peers: Peers,
    attend: Callable[..., Tensor],
    shared_queries: bool = False,
) -> Tensor:
    """Tensors are [batch, heads, tokens, width], with this rank's video tokens after `before` shared ones.

    `tokens` gives each rank's places in the video. With `shared_queries`, q has no video tokens.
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
