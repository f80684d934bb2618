"""One call of self-attention on one rank: what every way of exchanging K/V works with."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from sparsp_core.attention.kernels.choice import KernelChoice
from sparsp_core.attention.kernels.dense import attend_fast
from sparsp_core.attention.mask import Partial, Shared, TileMask, merge
from sparsp_core.attention.patterns import Dynamic, Rows, Sol
from sparsp_core.attention.routing import Routing
from sparsp_core.attention.tiles import joined
from sparsp_core.planner.cost import heads_per_group

Dense = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

_SCORES_AT_ONCE = 1 << 27  # pairs of tiles that a dynamic pattern scores together: 0.5 GB, or 96 heads at 720p


class Peers(Protocol):
    """The other ranks of a stage. Messages with one tag from one rank arrive in order."""

    def send(self, ranks: Iterable[int], tag: str, tensors: Sequence[Tensor]) -> None: ...

    def receive(self, rank: int, tag: str) -> Sequence[Tensor]: ...


def sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """PyTorch's dense attention, for a worker that runs without ComfyUI."""
    mask = None if bias is None else bias[None]
    return torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], mask)[0]


@dataclass(frozen=True, eq=False)
class Call:
    """The inputs of one self-attention on one rank. Tensors are [heads, this rank's tokens, width].

    `dense` is ComfyUI's own attention, taking q, k, v and a bias for each key. `choice` is None on dense steps and
    layers. `all_keys` says that some rank's kernel must see every key. `observe` is shown the masks that a dynamic
    pattern chooses for this rank's queries.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    routing: Routing
    peers: Peers
    dense: Dense
    choice: KernelChoice | None
    shared: Shared | None = None
    all_keys: bool = False
    observe: Callable[[Tensor], None] | None = None

    @property
    def dynamic(self) -> Dynamic | None:
        pattern = self.routing.spread.pattern
        return pattern if self.choice and isinstance(pattern, Dynamic) else None

    def groups(self, heads: range, split: int) -> list[slice]:
        """Splits the heads into groups, so that one group's transfer hides behind another's compute.

        Each rank attends one in `split` of the queries. Every rank must find the same groups, so only shapes count.
        """
        routing, size = self.routing, max(1, len(heads))
        if routing.others:
            queries, density = routing.spread.grid.tokens / split, routing.density if self.choice else 1
            size = heads_per_group(queries, routing.all_keys.tokens, density, self.dynamic is not None)
        if self.dynamic:
            size = min(size, max(1, _SCORES_AT_ONCE * split // (len(routing.queries) * len(routing.keys))))
        return [slice(first, min(first + size, heads.stop)) for first in range(heads.start, heads.stop, size)]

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

    def attend_shared(self, heads: slice, q: Tensor) -> Partial | None:
        """Attention to the shared keys, which a sparse kernel then merges with its own."""
        return self.shared and attend_fast(q, self.shared.k[heads], self.shared.v[heads], self.shared.bias)

    def attend_dynamic(self, heads: slice, q: Tensor, rows: Rows, k: Tensor, v: Tensor) -> Tensor:
        """Attention under a dynamic pattern for these rows, given all the window's keys, packed rank by rank."""
        pattern, choice, keys = self.dynamic, self.choice, self.routing.all_keys
        assert pattern and choice
        if not q.numel():
            return q
        if choice.sol and isinstance(pattern, Sol):
            shared = self.shared and Shared(self.shared.k[heads], self.shared.v[heads], self.shared.bias)
            return choice.sol(q, k, v, rows.queries, keys, pattern.tau, shared)
        allowed, pooled = pattern.select(q, rows, pattern.summarise(k, v, keys).index_select(1, keys.order))
        return choice.kernel(q, k, v, TileMask(allowed, rows.queries, keys, pooled), self.attend_shared(heads, q)).out

    def start_shared_queries(self, q: Tensor, bias: Tensor | None = None) -> Callable[[], Tensor]:
        """Starts dense attention for queries that every rank has, with a bias for each on all the video's keys.

        Each rank attends to its own keys and the results are merged, so that none has to fetch them all.
        The function returned waits for the others' parts, which can travel during other work.
        """
        mine = attend_fast(q, self.k, self.v)
        self.peers.send(self.routing.others, "partial", mine)

        def result() -> Tensor:
            ranks = range(self.routing.spread.ranks)
            parts = [mine if r == self.routing.rank else Partial(*self.peers.receive(r, "partial")) for r in ranks]
            if bias is not None:
                parts = [Partial(part.out, part.lse + bias) for part in parts]
            among_shared = self.attend_shared(slice(None), q)
            return merge([*parts, among_shared] if among_shared else parts).out

        return result


def joined_heads(groups: Sequence[Tensor]) -> Tensor:
    """Joins groups of heads into one tensor, laid out token by token, which saves the model a copy."""
    return joined([group.transpose(0, 1) for group in groups]).transpose(0, 1)
