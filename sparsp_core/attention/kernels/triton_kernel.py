"""Block-sparse attention in Triton, for fp16 and bf16. Importing this needs Triton."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsp_core.attention.mask import PIECE, TileMask
from sparsp_core.attention.partial import Partial

# Two stages of 64-token pieces fit the 99 KB of shared memory that GeForce cards give a block.
LAUNCH = {"num_warps": 4, "num_stages": 2}


@triton.jit
def sparse_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    q_tile: tl.tensor,
    q_pieces: tl.tensor,
    k_pieces: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    queries: tl.int32,
    keys: tl.int32,
    rows_per_head: tl.int32,
    scale: tl.float32,
    width: tl.constexpr,
    piece: tl.constexpr,
) -> None:
    """One program attends one piece of queries, for one head, to the key pieces in its row of the mask."""
    mine, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    lane, channel = tl.arange(0, piece), tl.arange(0, width)
    asking = head * queries + tl.load(q_pieces + 2 * mine) + lane
    live = lane < tl.load(q_pieces + 2 * mine + 1)
    q_piece = tl.load(q + asking[:, None] * width + channel[None, :], mask=live[:, None], other=0.0)
    peak = tl.full([piece], float("-inf"), tl.float32)  # in powers of two, like `scale`
    mass = tl.zeros([piece], tl.float32)
    total = tl.zeros([piece, width], tl.float32)
    row = head * rows_per_head + tl.load(q_tile + mine)
    for entry in range(tl.load(offsets + row), tl.load(offsets + row + 1)):
        column = tl.load(columns + entry)
        present = lane < tl.load(k_pieces + 2 * column + 1)
        seen = (head * keys + tl.load(k_pieces + 2 * column) + lane)[:, None] * width + channel[None, :]
        k_piece = tl.load(k + seen, mask=present[:, None], other=0.0)
        v_piece = tl.load(v + seen, mask=present[:, None], other=0.0)
        scores = tl.where(present[None, :], tl.dot(q_piece, tl.trans(k_piece)) * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(v_piece.dtype), v_piece, total * fade[:, None])
        peak = higher
    mass = tl.maximum(mass, 1.0)  # only an empty row has less; its output is 0 and its peak stays -inf
    result = (total / mass[:, None]).to(out.dtype.element_ty)
    tl.store(out + asking[:, None] * width + channel[None, :], result, mask=live[:, None])
    tl.store(lse + asking, (peak + tl.log2(mass)) * 0.6931471805599453, mask=live)


def fused(q: Tensor, k: Tensor, v: Tensor, mask: TileMask) -> Partial:
    heads, queries, width = q.shape
    lists = mask.lists
    if not len(lists[-1]) or not heads:
        return Partial.nothing(q)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out, lse = torch.empty_like(q), q.new_empty((heads, queries), dtype=torch.float32)
    rows_per_head = len(mask.q_sizes) if len(mask.allowed) > 1 else 0
    scale = math.log2(math.e) / math.sqrt(width)
    sparse_attention[len(lists[0]), heads](
        q, k, v, out, lse, *lists, queries, k.shape[1], rows_per_head, scale, width, PIECE, **LAUNCH
    )
    return Partial(out, lse)
