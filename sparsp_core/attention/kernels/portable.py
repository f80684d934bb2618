"""Block-sparse attention from PyTorch's own operators, for CPUs and for cards without Triton.

It gathers the keys that a query tile sees and attends to those alone, so nothing is padded and nothing masked
is computed.
"""

import torch
from torch import Tensor

from sparsp_core.attention.mask import Partial, TileMask, attend
from sparsp_core.attention.tiles import starts_of

_BATCH_BYTES = 128 << 20  # of keys gathered for one call: a card needs many rows at once to be busy
_PIECE_KEYS = 2048  # gathered at a time on a CPU, which wants them to stay in its cache


def in_batches(q: Tensor, k: Tensor, v: Tensor, mask: TileMask) -> Partial:
    """Block-sparse attention for a card. Rows of the mask with equal sizes go into one call of SDPA."""
    heads, queries, width = q.shape
    keys, tiles = k.shape[1], len(mask.queries)
    out, lse = Partial.nothing(q.reshape(-1, width))
    q, k, v = (x.reshape(-1, width) for x in (q, k, v))
    k_sizes, q_starts = mask.keys.sizes.to(q.device), starts_of(mask.queries.sizes).to(q.device)
    k_tile, allowed = mask.keys.place_of_token, mask.at_hand
    counts = (allowed * k_sizes.int()).sum(2).cpu().expand(heads, -1)
    allowed = allowed.expand(heads, -1, -1)
    shapes: dict[tuple[int, int], list[int]] = {}
    for row, shape in enumerate(zip(mask.queries.sizes.repeat(heads).tolist(), counts.flatten().tolist(), strict=True)):
        if shape[1]:
            shapes.setdefault(shape, []).append(row)
    for (size, count), rows in shapes.items():
        at_once = max(1, _BATCH_BYTES // (count * width * k.element_size()))
        for batch in torch.tensor(rows, device=q.device).split(at_once):
            head, tile = batch // tiles, batch % tiles
            seen = (allowed[head, tile][:, k_tile].nonzero()[:, 1].view(-1, count) + head[:, None] * keys).flatten()
            asking = (head * queries + q_starts[tile])[:, None] + torch.arange(size, device=q.device)
            k_seen, v_seen = (x.index_select(0, seen).view(-1, count, width) for x in (k, v))
            out[asking], lse[asking] = attend(q[asking], k_seen, v_seen)
    return Partial(out.view(heads, queries, width), lse.view(heads, queries))


def _row(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, space: Tensor) -> tuple[Tensor, Tensor]:
    outs, lses = [], []
    for piece in seen.split(len(space)):
        gather = space[: len(piece)]
        scores = q @ torch.index_select(k, 0, piece, out=gather).T
        weights = scores.softmax(1)
        # Any one score and its weight give the log-sum-exp, unless that weight has underflowed.
        score, weight = scores[:, 0], weights[:, 0]
        if weight.min() < 1e-20:
            score, weight = scores.amax(1), weights.amax(1)
        lses.append(score - weight.log())
        outs.append(weights @ torch.index_select(v, 0, piece, out=gather))
    lse = torch.stack(lses)
    total = torch.zeros_like(outs[0])
    for out, share in zip(outs, lse.softmax(0)[..., None], strict=True):
        total.addcmul_(out, share)
    return total, lse.logsumexp(0)


def row_by_row(q: Tensor, k: Tensor, v: Tensor, mask: TileMask) -> Partial:
    """Block-sparse attention for a CPU, whose SDPA is slow on as few queries as a tile has."""
    out, lse = Partial.nothing(q)
    k_tile, sizes = mask.keys.place_of_token, mask.queries.sizes.tolist()
    space = torch.empty(_PIECE_KEYS, q.shape[2])
    for head, allowed in enumerate(mask.at_hand.expand(len(q), -1, -1)):
        keys, values = k[head].float().contiguous(), v[head].float().contiguous()
        parts = (x.split(sizes) for x in (q[head].float() * q.shape[2] ** -0.5, out[head], lse[head]))
        for row, queries, row_out, row_lse in zip(allowed, *parts, strict=True):
            if len(seen := row.index_select(0, k_tile).nonzero()[:, 0]):
                row_out[:], row_lse[:] = _row(queries, keys, values, seen, space)
    return Partial(out, lse)


def gathered(q: Tensor, k: Tensor, v: Tensor, mask: TileMask, prior: Partial | None = None) -> Partial:
    return mask.complete(q, (row_by_row if q.is_cpu else in_batches)(q, k, v, mask), prior)
