"""A rank's tokens, arranged for a module that takes a sequence frame by frame, each with its own sound or face."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsp_core.attention.tiles import starts_of
from sparsp_core.parallel.rank import Rank


class Frames:
    """The sequence has `length` tokens and begins with `count` frames of `size`, of which a rank has any parts.

    Such a module treats each token on its own, but needs frames of one length. So it gets the frames that this rank has
    some of, each filled up with copies of its last token.
    """

    def __init__(self, rank: Rank, length: int, before: int, count: int, size: int) -> None:
        self._covered, self._uncut = count * size, rank.uncut
        self.count, self.size = count, size
        if self._uncut:
            return
        frame = rank.positions(length, before, on_cpu=True) // size
        order = frame.argsort(stable=True)[: int((frame < count).sum())]
        frames, counts = frame[order].unique_consecutive(return_counts=True)
        self.count, self.size = len(frames), max(counts.tolist(), default=0)
        columns = torch.arange(self.size)
        rows = order[starts_of(counts)[:, None] + columns.minimum(counts[:, None] - 1)].flatten()
        real = (columns < counts[:, None]).flatten().nonzero()[:, 0]
        self._frames, self._order, self._rows, self._real = (
            x.to(rank.link.device) for x in (frames, order, rows, real)
        )

    def of(self, by_frame: Tensor) -> Tensor:
        """The entries for these frames, from [batch, all frames, ...]."""
        return by_frame if self._uncut else by_frame.index_select(1, self._frames)

    def arranged(self, tokens: Tensor) -> Tensor:
        """[batch, this rank's tokens, ...] as [batch, count * size, ...]."""
        return tokens[:, : self._covered] if self._uncut else tokens.index_select(1, self._rows)

    def through(self, module: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`x`, with the tokens that lie in frames replaced by what the module makes of them."""
        if not self.count:
            return x
        out = module(self.arranged(x))
        if self._uncut:
            return out if self._covered == x.shape[1] else torch.cat([out, x[:, self._covered :]], 1)
        return x.index_copy(1, self._order, out.index_select(1, self._real))
