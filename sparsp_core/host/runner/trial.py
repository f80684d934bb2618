"""The trial: whether patched layers give the same for a few tokens of one branch as for many tokens of all branches.

Self-attention is the one place where the exchange brings tokens together, so it is replaced by a sum that leaves each
token to itself. Whatever then still depends on the other tokens is the patch's doing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.tiles import Grid
from sparsp_core.host.families.base import Args, Forward
from sparsp_core.host.model.parcel import OVERRIDE, Parcel
from sparsp_core.host.runner.override import Asked
from sparsp_core.host.runner.requests import TryPatches
from sparsp_core.host.runner.stage import Finished, Stage, composed
from sparsp_core.parallel.job import Problem
from sparsp_core.parallel.rank import Rank
from sparsp_core.worker.feed import Feed
from sparsp_core.worker.link import Link
from sparsp_core.worker.out_of_memory import is_out_of_memory

_MANY, _FEW = 97, 41  # tokens; primes, so that no patch can fold both into frames
_TOLERANCE, _HALF_TOLERANCE = 2e-5, 2e-2  # of one layer's output; kernels round differently at different sizes
_TOKENS = Problem("whole", "works across the video's tokens outside the attention function")
_HEADS = Problem("whole", "treats attention's heads differently")
_BRANCHES = Problem("together", "needs the branches of guidance in one batch")


class _Sample(Rank):
    """A rank that holds these tokens and has no peers."""

    def __init__(self, grid: Grid, tokens: Tensor, link: Link) -> None:
        self.grid, self.link, self.count, self.carried = grid, link, len(tokens), len(tokens)
        self.routing: Any = SimpleNamespace(tokens=tokens, own=tokens.cpu())
        self.memos: Any = None
        self.stage, self.uncut, self.stock = 0, len(tokens) == grid.tokens, False


def alike(got: Tensor, expected: Tensor) -> bool:
    tolerance = _TOLERANCE if got.dtype == torch.float32 and got.is_cpu else _HALF_TOLERANCE
    return got.shape == expected.shape and not (got - expected).float().norm() > tolerance * expected.float().norm()


class Trial:
    def __init__(self, stage: Stage, parcel: Parcel, request: TryPatches, link: Link, feed: Feed) -> None:
        self._stage, self._parcel, self._request, self._link, self._feed = stage, parcel, request, link, feed
        self._every = torch.arange(request.grid.tokens, device=link.device)
        many = torch.linspace(0, len(self._every) - 1, min(_MANY, len(self._every))).long().to(link.device)
        self._many, self._few = many, many[1::2][-_FEW:] if len(many) > 1 else many
        self._inputs: dict[Any, Args] = {None: request.joint}  # by their row in the batch
        self._inputs.update(request.alone)
        self._args: dict[int | None, list[Args]] = {row: [] for row in self._inputs}
        self._entered: dict[tuple[int | None, int], Any] = {}
        self._problems: list[Problem] = []

    def run(self) -> list[Problem]:
        for row in reversed(self._inputs):  # the whole batch comes last, and its forward is the one that tries
            with contextlib.suppress(Finished):
                hook = functools.partial(self._hook, row)
                self._stage.call(self._inputs[row], hook, self._parcel, self._request.patching.inner, {})
        return self._problems

    def _hook(self, row: int | None, index: int, args: Args, extra: Args) -> Args:
        layers = self._request.layers
        self._args[row].append({**args, "transformer_options": dict(args["transformer_options"])})
        if row is None and index in layers:
            self._link.check()
            with self._feed.layer(index):
                self._try(index, composed(self._parcel, self._stage.layers[index].hook, extra))
        if self._problems or index >= max(layers, default=0):
            raise Finished
        return args

    def _try(self, index: int, block: Callable[[Args], Args]) -> None:
        request, many, few = self._request, self._many, self._few if self._request.split else self._many
        output = functools.cache(lambda row, tokens: self._output(index, block, row, tokens))

        def agree(rows: Any, tokens: Tensor, among: Tensor) -> bool:
            try:
                expected, calls = output(None, among)
                expected = expected.index_select(-2, torch.searchsorted(among, tokens))
                pairs = [(output(row, tokens), expected if row is None else expected[row : row + 1]) for row in rows]
                return all(alike(got, wanted) and made == calls for (got, made), wanted in pairs)
            except Exception as error:
                if is_out_of_memory(error) and among is not self._every:
                    raise
                return is_out_of_memory(error)  # the pool may be in use just because one card cannot hold every token

        if not agree(request.alone or [None], few, many):
            splits = not request.split or agree([None], few, many)
            self._problems.append(_BRANCHES if splits and request.alone else _TOKENS)
        elif request.split and request.thorough and index == request.layers[len(request.layers) // 2]:
            self._problems += [] if agree([None], few, self._every) else [_TOKENS]

    def _enter(self, row: int | None, tokens: Tensor) -> tuple[Forward, list[Tensor]]:
        """The branches begin with equal tokens, which would hide their mixing, so each has its channels rotated."""
        sample = _Sample(self._request.grid, tokens, self._link)
        forward = self._stage.family.forward(self._stage.network, sample, self._inputs[row])
        hidden = forward.enter(self._args[row][0])
        if self._request.alone:
            hidden[0] = torch.stack([x.roll(shift, -1) for shift, x in enumerate(hidden[0], row or 0)])
        return forward, hidden

    def _output(self, index: int, block: Callable[[Args], Args], row: int | None, tokens: Tensor) -> tuple[Tensor, Any]:
        """A layer's output for these tokens, and the calls of self-attention that it made."""
        stage, args, calls = self._stage, self._args[row], list[Any]()
        if (entered := self._entered.get((row, id(tokens)))) is None:
            entered = self._entered[row, id(tokens)] = self._enter(row, tokens)
        forward, hidden = entered

        def attention(stock: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *rest: Any, **kw: Any) -> Tensor:
            asked = Asked(stock, self._parcel.options.get(OVERRIDE, stage.watch.kernel), (q, k, v), rest, kw)
            if stage.watch.inside is None:
                return asked.as_it_came()
            q, k, v = asked.qkv
            calls.append((q.shape[1], k.shape[2] - len(tokens)))
            if asked.masks(forward.before, len(tokens)) or len(q) not in (1, len(hidden[0])):
                raise ValueError("the exchange cannot follow this call")
            if stage.watch.inside == "from_shared":
                return asked.result(q)
            if asked.patched and row is None and tokens is self._many:
                self._problems += self._override_problems(asked)
            return asked.result((q + k + v) / 3)

        stage.watch.inside = None
        options = args[index]["transformer_options"] | {OVERRIDE: attention}
        out = forward.layer(index, [x.clone() for x in hidden], args[index] | {"transformer_options": options}, block)
        return out[0].narrow(-2, forward.before, len(tokens)), calls

    def _override_problems(self, asked: Asked) -> Iterator[Problem]:
        """The exchange shows an override whole sequences, but only some of the heads, and one branch at a time."""
        qkv, half = asked.qkv, asked.qkv[0].shape[1] // 2
        expected = asked.attend(*qkv)
        if self._request.split and half and not alike(asked.attend(*(x[:, half:] for x in qkv)), expected[:, half:]):
            yield _HEADS
        for row, inputs in self._request.alone.items():
            own = {name: inputs["transformer_options"][name] for name in ("cond_or_uncond", "uuids")}
            options = asked.options["transformer_options"] | own
            got = asked.attend(*(x[row : row + 1] for x in qkv), transformer_options=options)
            if not alike(got, expected[row : row + 1]):
                yield _BRANCHES
