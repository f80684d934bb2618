"""One call of self-attention on one rank: what every way of exchanging K/V works with."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from sparsp_core.attention.mask import Kernel
from sparsp_core.attention.partial import Partial, attend, merge
from sparsp_core.attention.routing import Routing
from sparsp_core.plan.cost import QUERIES_PER_GROUP


class Peers(Protocol):
    """The other ranks of a stage. Messages with one tag from one rank arrive in order."""

    def send(self, ranks: Iterable[int], tag: str, tensors: Sequence[Tensor]) -> None: ...

    def receive(self, rank: int, tag: str) -> Sequence[Tensor]: ...


@dataclass(frozen=True, eq=False)
class Shared:
    """Keys and values of text, audio and reference tokens. Every rank has them all, and every query sees them."""

    k: Tensor
    v: Tensor
    bias: Tensor | None = None


def head_groups(heads: range, queries: int) -> list[slice]:
    """Heads travel and are attended in groups, so that one group's transfer hides behind another's compute."""
    size = math.ceil(QUERIES_PER_GROUP / max(1, queries))
    return [slice(first, min(first + size, heads.stop)) for first in range(heads.start, heads.stop, size)]


@dataclass(frozen=True, eq=False)
class Call:
    """Tensors are [heads, this rank's tokens, width].

    `dense` is the host's own attention, taking q, k, v and a bias for each key. `kernel` is None on dense
    steps and layers. `observe` is shown the query tiles and the masks that a dynamic pattern chooses for them.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    routing: Routing
    peers: Peers
    dense: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
    kernel: Kernel | None
    shared: Shared | None = None
    observe: Callable[[Tensor, Tensor], None] | None = None

    def attend_all(self, heads: slice, q: Tensor, ks: list[Tensor], vs: list[Tensor]) -> Tensor:
        """Dense attention to these keys and the shared ones."""
        if not q.numel():
            return q
        bias = None
        if self.shared is not None:
            if self.shared.bias is not None:
                bias = torch.nn.functional.pad(self.shared.bias, (sum(k.shape[1] for k in ks), 0))
            ks, vs = [*ks, self.shared.k[heads]], [*vs, self.shared.v[heads]]
        return self.dense(q, joined(ks), joined(vs), bias)

    def finish(self, heads: slice, q: Tensor, parts: Sequence[Partial | None]) -> Tensor:
        """Merge sparse parts with attention to the shared keys."""
        if self.shared is not None:
            parts = [*parts, attend(q, self.shared.k[heads], self.shared.v[heads], self.shared.bias)]
        return merge([part for part in parts if part is not None])

    def start_shared_queries(self, q: Tensor, bias: Tensor | None = None) -> Callable[[], Tensor]:
        """Dense attention for queries that every rank has, with a bias for each on all the video's keys.

        Each rank attends to its own keys and the results are merged, so that none has to fetch them all.
        The function returned waits for the others' parts, which can travel during other work.
        """
        mine = attend(q, self.k, self.v)
        self.peers.send(self.routing.others, "partial", mine)

        def result() -> Tensor:
            ranks = range(self.routing.spread.ranks)
            parts = [mine if r == self.routing.rank else Partial(*self.peers.receive(r, "partial")) for r in ranks]
            if bias is not None:
                parts = [Partial(part.out, part.lse + bias) for part in parts]
            return self.finish(slice(None), q, parts)

        return result


def joined(parts: Sequence[Tensor], dim: int = 1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
