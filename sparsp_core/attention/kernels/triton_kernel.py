"""Block-sparse attention in Triton, for fp16 and bf16. Importing this needs Triton.

Each shape is one binary, whatever it is given to merge, so the one that was checked on a card is the one that runs.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsp_core.attention.kernels.shapes import Shape
from sparsp_core.attention.mask import Partial, TileMask
from sparsp_core.attention.packing import SIZE_BITS

_BITS = tl.constexpr(SIZE_BITS)
_SIZE = tl.constexpr((1 << SIZE_BITS) - 1)
_LOG2_E = tl.constexpr(math.log2(math.e))
_SPAN = tl.constexpr(256)  # pieces that `list_pieces` looks at in one go


@triton.jit(do_not_specialize=["tiles", "count"])
def list_pieces(allowed: tl.tensor, pieces: tl.tensor, lists: tl.tensor, tiles: tl.int32, count: tl.int32) -> None:
    """One program writes one row of the mask as a list: how many key pieces it allows, and then those."""
    row = tl.program_id(0).to(tl.int64)
    mine, found = lists + row * (count + 1), 0
    for first in range(0, count, _SPAN):
        at = first + tl.arange(0, _SPAN)
        tile = tl.load(pieces + 3 * at + 2, mask=at < count, other=0)
        chosen = tl.load(allowed + row * tiles + tile, mask=at < count, other=0).to(tl.int32)
        tl.store(mine + found + tl.cumsum(chosen, 0), tl.load(pieces + 3 * at, mask=at < count), mask=chosen != 0)
        found += tl.sum(chosen, 0)
    tl.store(mine, found)


@triton.jit(do_not_specialize=["queries", "rows", "rows_per_head", "list_length", "has_prior", "has_pooled"])
def sparse_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    prior_out: tl.tensor,
    lse: tl.tensor,
    prior_lse: tl.tensor,
    pooled_out: tl.tensor,
    pooled_lse: tl.tensor,
    centre: tl.tensor,
    q_pieces: tl.tensor,
    lists: tl.tensor,
    q_head: tl.int32,  # the strides of q, k, v, out and prior_out
    q_token: tl.int32,
    k_head: tl.int32,
    k_token: tl.int32,
    v_head: tl.int32,
    v_token: tl.int32,
    out_head: tl.int32,
    out_token: tl.int32,
    prior_head: tl.int32,
    prior_token: tl.int32,
    queries: tl.int32,
    rows: tl.int32,
    rows_per_head: tl.int32,
    list_length: tl.int32,
    has_prior: tl.int32,
    has_pooled: tl.int32,
    scale: tl.float32,
    width: tl.constexpr,
    q_size: tl.constexpr,
    k_size: tl.constexpr,
) -> None:
    """One program attends one piece of queries, for one head, to the key pieces in its row's list."""
    head, mine = tl.program_id(1).to(tl.int64), q_pieces + 3 * tl.program_id(0)
    q_lane, k_lane, channel = tl.arange(0, q_size), tl.arange(0, k_size), tl.arange(0, width)
    own, row = tl.load(mine), tl.load(mine + 1)
    asking, live = (own >> _BITS).to(tl.int64) + q_lane, q_lane < (own & _SIZE)
    q_piece = tl.load(q + head * q_head + asking[:, None] * q_token + channel[None, :], mask=live[:, None], other=0.0)
    with_pooled, tile = (channel >= 0) & (has_pooled != 0), head * rows + row
    middle = tl.load(centre + head * width + channel, mask=with_pooled, other=0.0)
    rest = tl.load(pooled_lse + tile, mask=has_pooled != 0, other=float("-inf")) * _LOG2_E
    rest += tl.sum(q_piece.to(tl.float32) * middle[None, :], 1) * scale

    peak = tl.full([q_size], float("-inf"), tl.float32)  # in powers of two, like `scale`
    mass = tl.zeros([q_size], tl.float32)
    total = tl.zeros([q_size, width], tl.float32)
    listed = lists + (head * rows_per_head + row) * list_length
    k_at, v_at = k_lane[:, None] * k_token + channel[None, :], k_lane[:, None] * v_token + channel[None, :]
    for entry in range(tl.load(listed)):
        piece = tl.load(listed + 1 + entry)
        first, present = (piece >> _BITS).to(tl.int64), k_lane < (piece & _SIZE)
        k_piece = tl.load(k + (head * k_head + first * k_token) + k_at, mask=present[:, None], other=0.0)
        v_piece = tl.load(v + (head * v_head + first * v_token) + v_at, mask=present[:, None], other=0.0)
        scores = tl.where(present[None, :], tl.dot(q_piece, tl.trans(k_piece)), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(v_piece.dtype), v_piece, total * fade[:, None])
        peak = higher

    # The other parts join here. Started from them, the loop makes ptxas run sm_90's matrix products one by one.
    with_prior = live & (has_prior != 0)
    early = tl.load(prior_lse + head * queries + asking, mask=with_prior, other=float("-inf")) * _LOG2_E
    top = tl.maximum(tl.maximum(peak, -1e30), tl.maximum(rest, early))
    fade, rest, early = tl.exp2(peak - top), tl.exp2(rest - top), tl.exp2(early - top)
    mass = mass * fade + rest + early
    share = 1 / tl.maximum(mass, 1e-6)  # only a query that saw nothing has less; its output is 0
    total *= (fade * share)[:, None]
    total += (
        tl.load(pooled_out + tile * width + channel, mask=with_pooled, other=0.0)[None, :] * (rest * share)[:, None]
    )
    prior_out += head * prior_head + asking[:, None] * prior_token + channel[None, :]
    total += tl.load(prior_out, mask=with_prior[:, None], other=0.0).to(tl.float32) * (early * share)[:, None]
    result = total.to(out.dtype.element_ty)
    tl.store(out + head * out_head + asking[:, None] * out_token + channel[None, :], result, mask=live[:, None])
    tl.store(lse + head * queries + asking, (top + tl.log2(mass)) / _LOG2_E, mask=live)


def _lists(mask: TileMask, size: int) -> Tensor:
    """Lists the allowed key pieces as [masks, query tiles, 1 + key pieces]. All would fit, so no count is awaited."""
    if size not in mask.derived:
        pieces, (masks, rows, tiles) = mask.keys.pieces(size), mask.allowed.shape
        lists = mask.derived[size] = pieces.new_empty((masks, rows, 1 + len(pieces)))
        list_pieces[(masks * rows,)](mask.allowed.contiguous().view(torch.uint8), pieces, lists, tiles, len(pieces))
    return mask.derived[size]


def fused(shape: Shape, q: Tensor, k: Tensor, v: Tensor, mask: TileMask, prior: Partial | None = None) -> Partial:
    if not q.numel() or not k.numel():
        return mask.complete(q, Partial.nothing(q), prior)
    (heads, queries, width), pieces, lists = q.shape, mask.queries.pieces(shape.queries), _lists(mask, shape.keys)
    # Token by token, as the model wants it next.
    out, lse = q.new_empty((queries, heads, width)).transpose(0, 1), q.new_empty((heads, queries), dtype=torch.float32)
    prior_out, prior_lse = prior or (out, lse)  # placeholders for what is absent are never read
    strided = [x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v, out, prior_out)]
    sparse_attention[len(pieces), heads](
        *strided,
        *(x.contiguous() for x in (lse, prior_lse, *(mask.pooled or (lse, lse, lse)))),
        pieces,
        lists,
        *(stride for x in strided for stride in x.stride()[:2]),
        queries,
        len(mask.queries),
        len(mask.queries) if len(lists) > 1 else 0,
        lists.shape[2],
        int(prior is not None),
        int(mask.pooled is not None),
        math.log2(math.e) / math.sqrt(width),
        width,
        shape.queries,
        shape.keys,
        num_warps=shape.warps,
        num_stages=shape.stages,
    )
    return Partial(out, lse)
