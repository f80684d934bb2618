"""The Ulysses exchange for an attention function that must see whole sequences in their own order."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from sparsp_core.attention.exchanges.call import Peers
from sparsp_core.attention.routing import Routing
from sparsp_core.planner.cost import heads_per_group, share_heads
from sparsp_core.planner.micro_batches import MicroBatching, Piece


def even_parts(total: int, count: int) -> list[int]:
    return [total * (part + 1) // count - total * part // count for part in range(count)]


def _along_tokens(parts: Sequence[Tensor]) -> Tensor:
    """Joins tensors of [batch, heads, tokens, width] into one that is laid out token by token, like a model's."""
    parts = [part for part in parts if part.shape[2]] or parts[:1]
    return parts[0] if len(parts) == 1 else torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)


class _Inbox:
    """One rank's messages of one kind, by micro-batch and group of heads. It receives no more than is asked for."""

    def __init__(
        self, pieces: Sequence[Piece], groups: Sequence[slice], receive: Callable[[], Sequence[Tensor]]
    ) -> None:
        self._pieces, self._groups, self._receive = iter(pieces), groups, receive
        self._parts: dict[tuple[int, int], list[Tensor]] = {}

    def take(self, batch: int, group: int) -> list[Tensor]:
        while (batch, group) not in self._parts:
            (batches, groups), tensors = next(self._pieces), self._receive()
            each, sizes = len(tensors) // len(batches), [self._groups[n].stop - self._groups[n].start for n in groups]
            for number, tensor in enumerate(tensors):
                for n, part in zip(groups, tensor.split(sizes, 1) if len(sizes) > 1 else [tensor], strict=True):
                    self._parts.setdefault((batches[number // each], n), []).append(part)
        return self._parts.pop((batch, group))


class WholeExchange:
    """One call of attention on one rank: `add` each micro-batch in turn, `attend` once, and take each one's `result`.

    Tensors are [batch, heads, tokens, width], with a micro-batch's video tokens after `before` shared ones. With
    `shared_queries`, the queries have no video tokens.
    """

    def __init__(
        self, routing: Routing, peers: Peers, batching: MicroBatching, heads: int, before: int, shared_queries: bool
    ) -> None:
        self._routing, self._peers, self._batching = routing, peers, batching
        self._before, self._shared_queries = before, shared_queries
        self._sizes = [even_parts(count, batching.count) for count in routing.query_counts]
        self._total = sum(routing.query_counts)
        size = batching.heads or heads_per_group(self._total, self._total)
        self._groups = [
            [slice(first, min(first + size, own.stop)) for first in range(own.start, own.stop, size)]
            for own in share_heads(heads, routing.query_counts)
        ]
        self._given: list[Sequence[Tensor]] = []
        self._own: dict[tuple[int, int], Tensor] = {}  # this rank's results for itself, by micro-batch and group
        self._results = {
            rank: self._inbox(rank, "out", batching.outputs, self._groups[rank]) for rank in routing.others
        }

    def _inbox(self, sender: int, tag: str, pieces: Callable[[int], list[Piece]], groups: Sequence[slice]) -> _Inbox:
        peers = self._peers  # the inbox must not refer back to this exchange, whose tensors would then outlive it
        return _Inbox(pieces(len(groups)), groups, lambda: peers.receive(sender, tag))

    def _video(self, batch: int, heads: slice) -> list[Tensor]:
        tokens = slice(self._before, self._before + self._sizes[self._routing.rank][batch])
        return [x[:, heads, tokens] for x in self._given[batch][self._shared_queries :]]

    def add(self, qkv: Sequence[Tensor]) -> None:
        """Take the next micro-batch, and send what is due. Readers take turns, so that all can begin at once."""
        self._given.append(qkv)
        batch, others = len(self._given) - 1, self._routing.others
        due = slice(batch, None if len(self._given) == self._batching.count else batch + 1)
        for turn in itertools.zip_longest(*(self._batching.inputs(len(self._groups[rank]))[due] for rank in others)):
            for rank, piece in zip(others, turn, strict=True):
                if piece:
                    heads = slice(self._groups[rank][piece[1][0]].start, self._groups[rank][piece[1][-1]].stop)
                    self._peers.send([rank], "qkv", [x for each in piece[0] for x in self._video(each, heads)])

    def _whole(self, x: Tensor, parts: Sequence[Tensor]) -> Tensor:
        """The whole sequence, from the last micro-batch's `x` and every micro-batch's video tokens, rank by rank."""
        after = x[:, :, self._before + max(1, self._sizes[self._routing.rank][-1]) :]
        if order := self._routing.packed_order:
            parts = [_along_tokens(parts).transpose(1, 2).index_select(1, order[1]).transpose(1, 2)]
        return _along_tokens([x[:, :, : self._before], *parts, after])

    def _by_rank(self, out: Tensor) -> Iterator[list[Tensor]]:
        """Each rank's micro-batches of a result, with the shared tokens. One with no tokens carries a spare one."""
        if self._shared_queries:
            return ([out] * self._batching.count for _ in self._sizes)
        head, video, tail = out.tensor_split([self._before, self._before + self._total], 2)
        if order := self._routing.packed_order:
            video = video.index_select(2, order[0])
        parts = iter(video.split([size for own in self._sizes for size in own], 2))
        return (
            [
                _along_tokens([head, part if size else video[:, :, :1], tail])
                for size, part in zip(own, parts, strict=False)
            ]
            for own in self._sizes
        )

    def attend(self, attend: Callable[..., Tensor]) -> None:
        """Run attention on this rank's heads, and send the results."""
        me, batches, last = self._routing.rank, range(self._batching.count), self._given[-1]
        assert len(self._given) == len(batches)
        groups, pieces = self._groups[me], self._batching.outputs(len(self._groups[me]))
        inboxes = {rank: self._inbox(rank, "qkv", self._batching.inputs, groups) for rank in self._routing.others}
        results: list[list[list[Tensor]]] = []  # by group, rank and micro-batch

        def send(piece: Piece) -> None:
            for rank in self._routing.others:
                by_batch = ([results[group][rank][batch] for group in piece[1]] for batch in piece[0])
                self._peers.send([rank], "out", [torch.cat(each, 1) if len(each) > 1 else each[0] for each in by_batch])

        for group, heads in enumerate(groups):
            parts = [
                self._video(batch, heads) if rank == me else inboxes[rank].take(batch, group)
                for rank in range(len(self._sizes))
                for batch in batches
            ]
            spread = zip(last[self._shared_queries :], zip(*parts, strict=True), strict=True)
            whole = [self._whole(x[:, heads], each) for x, each in spread]
            results.append(list(self._by_rank(attend(*(x[:, heads] for x in last[: self._shared_queries]), *whole))))
            self._own |= {(batch, group): results[group][me][batch] for batch in batches}
            send(pieces[group])
        for piece in pieces[len(groups) :]:
            send(piece)
        self._given = []

    def result(self, batch: int) -> Tensor:
        """One micro-batch's output for all heads."""
        outs = [
            self._own.pop((batch, group)) if rank == self._routing.rank else self._results[rank].take(batch, group)[0]
            for rank, groups in enumerate(self._groups)
            for group in range(len(groups))
        ]
        return torch.cat([out.transpose(1, 2) for out in outs], 2).transpose(1, 2)
