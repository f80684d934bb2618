"""Block-sparse attention from PyTorch's own operators, for CPUs and for cards without Triton.

It gathers the keys that a query tile sees and attends to those alone. Rows of the mask with equal sizes go
into one call, so nothing is padded and nothing masked is computed.
"""

import torch
from torch import Tensor

from sparsp_core.attention.mask import TileMask
from sparsp_core.attention.partial import Partial, attend
from sparsp_core.attention.tiles import starts_of

# Keys gathered for one call. A card needs many rows at once to be busy; a CPU wants them to stay in its cache.
_GATHERED_BYTES = {"cuda": 128 << 20, "cpu": 1 << 20}


def gathered(q: Tensor, k: Tensor, v: Tensor, mask: TileMask) -> Partial:
    heads, queries, width = q.shape
    keys, tiles = k.shape[1], len(mask.q_sizes)
    out, lse = Partial.nothing(q.reshape(-1, width))
    q, k, v = (x.reshape(-1, width) for x in (q, k, v))
    k_sizes, q_starts = mask.k_sizes.to(q.device), starts_of(mask.q_sizes).to(q.device)
    k_tile = torch.repeat_interleave(k_sizes, output_size=keys)
    allowed = mask.allowed.expand(heads, -1, -1)
    counts = (mask.allowed * k_sizes.int()).sum(2).cpu().expand(heads, -1)
    shapes: dict[tuple[int, int], list[int]] = {}
    for row, shape in enumerate(zip(mask.q_sizes.repeat(heads).tolist(), counts.flatten().tolist(), strict=True)):
        if shape[1]:
            shapes.setdefault(shape, []).append(row)
    for (size, count), rows in shapes.items():
        at_once = max(1, _GATHERED_BYTES[q.device.type] // (count * width * k.element_size()))
        for batch in torch.tensor(rows, device=q.device).split(at_once):
            head, tile = batch // tiles, batch % tiles
            seen = (allowed[head, tile][:, k_tile].nonzero()[:, 1].view(-1, count) + head[:, None] * keys).flatten()
            asking = (head * queries + q_starts[tile])[:, None] + torch.arange(size, device=q.device)
            k_seen, v_seen = (x.index_select(0, seen).view(-1, count, width) for x in (k, v))
            out[asking], lse[asking] = attend(q[asking], k_seen, v_seen)
    return Partial(out.view(heads, queries, width), lse.view(heads, queries))
