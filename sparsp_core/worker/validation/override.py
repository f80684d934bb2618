"""Validates a workflow's attention override, apart from the layer: its kernel may quantise many tokens together."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from sparsp_core.models.adapter import Args, Attend
from sparsp_core.models.minimax.block_sparse import SplitLayer
from sparsp_core.patches.validate import BRANCHES, TOKENS, across_sizes, alike, distance, is_exact
from sparsp_core.pool.model_requests import Problem, StateError
from sparsp_core.worker.override import AttentionArgs

_HEADS = Problem("whole", "treats attention's heads differently")
SPARSE = Problem("sparse", "makes attention sparse")
_QUANTISED = 0.1  # how far apart eight bits may put the results for two sets of queries
_REORDERED = 0.35  # and four bits those for two orders of the keys
_LEVELS = 6


def heads_and_branches(asked: AttentionArgs, split: bool, alone: Mapping[int, Args]) -> Iterator[Problem]:
    """Yields the problems of an override that gets only some heads and one branch at a time, as in the exchange."""
    qkv, half = asked.qkv, asked.qkv[0].shape[1] // 2
    expected = asked.attend(*qkv)
    if split and half and not alike(asked.attend(*(x[:, half:] for x in qkv)), expected[:, half:]):
        yield _HEADS
    for row, inputs in alone.items() if len(expected) > 1 else ():
        own = {name: inputs["transformer_options"][name] for name in ("cond_or_uncond", "uuids")}
        options = asked.options.get("transformer_options", {}) | own
        got = asked.attend(*(x[row : row + 1] for x in qkv), transformer_options=options)
        if row < len(expected) and not alike(got, expected[row : row + 1]):
            yield BRANCHES


def queries(asked: AttentionArgs) -> Iterator[Problem]:
    """Yields a problem if an override mixes queries, since outside self-attention it gets only one rank's.

    The test swaps neighbouring queries, which changes no quantiser's scale.
    """
    q, k, v = asked.qkv
    expected, order = asked.attend(q, k, v), torch.arange(q.shape[2], device=q.device)
    order[2:-1:4], order[3::4] = order[3::4].clone(), order[2:-1:4].clone()
    swapped, half = asked.attend(q[:, :, order], k, v), q.shape[2] // 2
    moved = distance([swapped[:, :, 0::4], swapped[:, :, 1::4]], [expected[:, :, 0::4], expected[:, :, 1::4]])
    apart = distance([asked.attend(q[:, :, half:], k, v)], [expected[:, :, half:]])
    if moved > torch.finfo(q.dtype).eps or apart > (across_sizes(q) if is_exact(q) else _QUANTISED):
        yield TOKENS


def sparsity(asked: AttentionArgs, tokens: int) -> Iterator[Problem]:
    """Yields a problem if an override is sparse, which shows as a result that depends on the order of its keys.

    Queries of zero reveal a choice among equal scores.
    """
    generator, given = torch.Generator().manual_seed(0), asked.qkv[0]
    q, k, v = torch.randn(3, 1, 1, tokens, given.shape[3], generator=generator).to(given)
    q[:, :, ::2], order = 0, torch.randperm(tokens, generator=generator).to(given.device)
    options = asked.options.get("transformer_options", {})
    levels = options.get("sample_sigmas", torch.zeros(0))[:-1]
    for level in levels.flip(0)[:: len(levels) // _LEVELS + 1].split(1) if len(levels) else [options.get("sigmas")]:
        at = {"transformer_options": options | {"sigmas": level}}
        first, second = asked.attend(q, k, v, **at), asked.attend(q, k[:, :, order], v[:, :, order], **at)
        if distance([second[:, :, ::2], second[:, :, 1::2]], [first[:, :, ::2], first[:, :, 1::2]]) > _REORDERED:
            yield SPARSE
            return


def splits_by_heads(patch: Any, args: Args) -> bool:
    """Checks that Block Sparse Attention on H3 gives the same for a few heads at a time. False if it is dense here."""
    x, given = args["img"], {name: args[name] for name in ("rope_freqs", "transformer_options")}
    if not (attention := (layer := SplitLayer(patch, {})).attention_for(args, given["rope_freqs"])):
        return False

    def in_parts(tensors: list[torch.Tensor], attend: Attend) -> torch.Tensor:
        return torch.cat([attend(*part) for part in zip(*(each.chunk(4, 1) for each in tensors), strict=True)], 1)

    h = torch.nn.functional.rms_norm(x, x.shape[-1:])
    with layer.remembering():
        expected = attention(h, **given)
    if distance([layer.split(attention, given["rope_freqs"], in_parts)(h, **given)], [expected]) > (
        across_sizes(x) if is_exact(x) else _QUANTISED
    ):
        raise StateError("cannot be divided by heads")
    return True
