"""Hiding the link behind a whole layer: the order in which micro-batches exchange their heads, and what that takes.

A rank cuts its tokens into micro-batches. Outside self-attention a layer treats each token alone, so one micro-batch's
queries, keys and values travel while the next is computed. Attention itself runs on whole sequences, a group of heads
at a time, and hides the rest.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

Piece = tuple[range, range]  # the micro-batches and the groups of heads in one message


@dataclass(frozen=True)
class MicroBatching:
    """How many micro-batches a rank has, and in which order its link moves them.

    `early` is the share of the groups whose inputs leave as soon as a micro-batch has them. `eager` is the share whose
    outputs return at once; of the others, only the first micro-batch's do. `heads` is a group's size, or 0 for the
    usual one.
    """

    count: int = 1
    early: float = 1.0
    eager: float = 1.0
    heads: int = 0

    def inputs(self, groups: int) -> list[Piece]:
        """The messages with queries, keys and values for a rank that has so many groups, in order."""
        last, early = self.count - 1, min(groups, max(1, round(self.early * groups)))
        ahead = [(range(batch, batch + 1), range(early)) for batch in range(last if groups else 0)]
        return ahead + [(range(last * (n < early), self.count), range(n, n + 1)) for n in range(groups)]

    def outputs(self, groups: int) -> list[Piece]:
        """The messages with that rank's results, in order."""
        eager = math.floor(self.eager * groups)
        behind = [(range(batch, batch + 1), range(eager, groups)) for batch in range(1, self.count) if eager < groups]
        return [(range(self.count if n < eager else 1), range(n, n + 1)) for n in range(groups)] + behind


@dataclass(frozen=True, kw_only=True)
class LayerTimes:
    """One rank's seconds in a layer: computing outside and inside attention, and moving its inputs and outputs."""

    rest: float
    attention: float
    inputs: float
    outputs: float

    def order(self, count: int, heads: int) -> MicroBatching:
        """The order that gives the link as much to move during each kind of compute as that can hide."""
        early = min(1.0, self.rest / (self.inputs + self.outputs))
        spare = self.attention - self.inputs * (1 - early * (count - 1) / count)
        return MicroBatching(count, round(early, 2), round(min(1.0, max(0.0, spare / self.outputs)), 2), heads)


@functools.lru_cache(maxsize=4096)
def simulate_layer(times: LayerTimes, batching: MicroBatching, groups: Sequence[float], latency: float) -> float:
    """Seconds for a layer among others, on a link that moves one message after another. `groups` are their shares."""
    count, inputs, outputs = batching.count, batching.inputs(len(groups)), batching.outputs(len(groups))
    now = link = start = 0.0
    returned = [0.0] * count

    def send(piece: Piece, seconds: float) -> float:
        nonlocal link
        link = max(link, now) + seconds * len(piece[0]) / count * sum(groups[piece[1].start : piece[1].stop])
        return link + latency

    for _ in range(3):  # the last is as those in the middle of a model
        start = now
        for batch in range(count):
            now = max(now, returned[batch]) + times.rest / count
            if batch + 1 < count:
                send(inputs[batch], times.inputs)
        for group, arrival in enumerate([send(piece, times.inputs) for piece in inputs[count - 1 :]]):
            now = max(now, arrival) + times.attention * groups[group]
            returned = [send(outputs[group], times.outputs)] * count
        for piece in outputs[len(groups) :]:
            returned[piece[0].start] = send(piece, times.outputs)
    return now - start
