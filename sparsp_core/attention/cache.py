"""DualParal's feature cache: keys and values that one window leaves on a worker for the window before it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.routing import Routing


class FeatureCache:
    """A worker's cached keys and values, as [heads, tokens, width] for each self-attention of the stage.

    The host names the entries. `memos` is for whatever else an adapter keeps from one model call of a run to the next.
    """

    def __init__(self) -> None:
        self._entries: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self.memos: dict[Any, Any] = {}

    def writer(self, name: str, routing: Routing, first: int, count: int) -> Callable[[Tensor, Tensor], None]:
        """Returns a function that stores this rank's share of `count` latents from `first`, attention by attention."""
        rows = routing.rows_of_latents(first, count)
        entry = self._entries[name] = []
        return lambda k, v: entry.append((k.index_select(1, rows), v.index_select(1, rows)))

    def extender(
        self, name: str, move: Callable[[Tensor], Tensor], last_use: bool
    ) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """Returns a function that appends the stored keys, `move`d to their new positions. A last use frees them."""
        waiting = self._entries.pop(name) if last_use else list(self._entries[name])

        def extend(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            ahead_k, ahead_v = waiting.pop(0)
            return torch.cat([k, move(ahead_k)], 1), torch.cat([v, ahead_v], 1)

        return extend

    def drop(self, name: str) -> None:
        del self._entries[name]

    def clear(self) -> None:
        self._entries.clear()
        self.memos.clear()
