"""The sol pattern by comfy-kitchen's `sol_attn`, which ships with ComfyUI and needs no Triton.

That kernel chooses the tiles itself, so it needs all the keys, in blocks of 64 in the window's order. This file
arranges any rank's tensors so that it computes our definition. A whole window on one rank needs no copy.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.mask import Shared
from sparsp_core.attention.packing import Packing

_BLOCK = 64
_HALF = _BLOCK // 2
_DEAD = -1e4  # a bias that removes a key. It is finite, so that a block of such keys cannot give a NaN


@dataclass(frozen=True, eq=False)
class _Arrangement:
    """How a rank's keys and queries are laid out in the kernel's blocks.

    `keys` says which key each row of the blocks holds, and `lengths` how many rows of each block are real. Queries are
    given as they are, with the `offset` of their first row, or else spread to their `slots` among empty rows, which
    choose no tiles and so cost little. None means that nothing needs doing.
    """

    keys: Tensor | None
    lengths: Tensor | None
    slots: Tensor | None
    offset: int


@functools.lru_cache(maxsize=32)
def _arrange(queries: Packing, keys: Packing, sinks: int, takes_offset: bool) -> _Arrangement:
    order = keys.tiles.argsort()
    sizes, rows, lengths = keys.sizes[order], keys.padded(_BLOCK)[order].flatten(), None
    if bool((sizes[:-1] == _BLOCK).all()):
        rows = rows[: keys.tokens]
    else:
        lengths = torch.cat([torch.full((sinks,), _BLOCK), sizes]).to(keys.device, torch.int32)
    lanes = torch.arange(_BLOCK)
    slots = ((sinks + queries.tiles[:, None]) * _BLOCK + lanes)[lanes < queries.sizes[:, None]]
    all_rows = len(slots) == sinks * _BLOCK + len(rows)
    as_they_are = bool((slots.diff() == 1).all()) and (all_rows or (takes_offset and lengths is None))
    return _Arrangement(
        keys=None if torch.equal(rows, torch.arange(keys.tokens)) else rows.to(keys.device),
        lengths=lengths,
        slots=None if as_they_are else slots.to(keys.device),
        offset=int(slots[0]) if as_they_are else 0,
    )


def _sink_blocks(shared: Shared, k_means: Tensor, blocks: int) -> tuple[Tensor, Tensor, Tensor]:
    """The shared keys, values and biases as blocks that every query sees, as [rows, heads, width] and [rows].

    The kernel sets its threshold from the mean and variance of all the blocks' means, and the pattern counts only the
    video's. So half of each block is dead ballast, which puts the blocks' means one deviation above and below the
    video's mean in turn. Both statistics then stay as they were.
    """
    count = shared.k.shape[1]
    wanted = torch.arange(blocks * _HALF, device=k_means.device).view(blocks, _HALF)
    rows = wanted.clamp(max=count - 1)
    k, v = (x.transpose(0, 1)[rows] for x in (shared.k, shared.v))
    deviation, centre = torch.std_mean(k_means, dim=1, correction=0)
    targets = torch.stack([centre + deviation, centre - deviation])[:, None]
    ballast = (2 * targets - k.unflatten(0, (-1, 2))).flatten(0, 1).to(k.dtype)
    bias = k_means.new_zeros(rows.shape) if shared.bias is None else shared.bias[rows].float().clamp(min=_DEAD)
    bias = torch.nn.functional.pad(bias.masked_fill_(wanted >= count, _DEAD), (0, _HALF), value=_DEAD)
    return torch.cat([k, ballast], 1).flatten(0, 1), torch.cat([v, v], 1).flatten(0, 1), bias.flatten()


class KitchenSol:
    def __init__(self, sol_attn: Callable[..., Tensor]) -> None:
        self._sol_attn = sol_attn
        self._takes_offset = "q_offset" in inspect.signature(sol_attn).parameters

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, queries: Packing, keys: Packing, tau: float, shared: Shared | None
    ) -> Tensor:
        """Sol attention on [heads, tokens, width]. `keys` are all of the window's tiles, in any order."""
        sinks = 0 if shared is None else 2 * -(-shared.k.shape[1] // _BLOCK)
        plan = _arrange(queries, keys, sinks, self._takes_offset)
        front = shared and _sink_blocks(shared, keys.means(k), sinks)
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        options: dict[str, Any] = {"q_offset": plan.offset} if plan.offset else {}
        if plan.keys is not None:
            k, v = k.index_select(0, plan.keys), v.index_select(0, plan.keys)
        if front:
            k, v = torch.cat([front[0], k]), torch.cat([front[1], v])
            bias = torch.nn.functional.pad(front[2], (0, len(k) - len(front[2])))
            options |= {"sink_blocks": [0, sinks], "key_bias": bias}
        if plan.slots is not None:
            q = q.new_zeros(k.shape).index_copy_(0, plan.slots, q)
        out = self._sol_attn(q[None], k[None], v[None], tau=tau, block_len=plan.lengths, **options)[0]
        return (out if plan.slots is None else out.index_select(0, plan.slots)).transpose(0, 1)


def installed(device: torch.device) -> KitchenSol:
    """Returns the compiled kernel for this card, or raises. The eager one would take quadratic memory."""
    import comfy_kitchen

    if not hasattr(comfy_kitchen, "sol_attn_is_available") or not comfy_kitchen.sol_attn_is_available(device):
        raise NotImplementedError("it has no compiled sol_attn for this card and this build of PyTorch")
    return KitchenSol(comfy_kitchen.sol_attn)
