"""Validates that patched layers give a token the same, whichever other tokens and branches of guidance are beside it.

Self-attention is the one place where the exchange brings tokens together, so it is replaced by a sum that leaves each
token to itself. What then still depends on the other tokens, more than in the unpatched layer, is the patch's doing.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.rank import Rank
from sparsp_core.attention.tiles import Grid
from sparsp_core.models.adapter import OVERRIDE, Args, Forward
from sparsp_core.models.minimax import block_sparse
from sparsp_core.out_of_memory import is_out_of_memory
from sparsp_core.patches import validate
from sparsp_core.patches.validate import BRANCHES, TOKENS
from sparsp_core.pool.model_requests import Problem, Validate
from sparsp_core.transport.link import Link
from sparsp_core.weights.prefetch import Prefetcher
from sparsp_core.worker.applied_patches import AppliedPatches
from sparsp_core.worker.override import AttentionArgs
from sparsp_core.worker.stage import Finished, Stage, composed, patch_of
from sparsp_core.worker.validation import override
from sparsp_core.worker.validation.trace import Trace

_MANY, _FEW = 97, 41  # tokens; primes, so that no patch can fold both into frames
_BY_HEADS = "Block Sparse Attention"  # among what is proven
_MARGIN = 4  # a patch may magnify the rounding that the unpatched layer has
AROUND = Problem("whole", "goes around the attention function")
_NOT_FINITE = Problem("unfit", "gave NaN when it was tried, so it could not be checked")


class _Sample(Rank):
    """A mock rank that holds these tokens and has no peers."""

    def __init__(self, grid: Grid, tokens: Tensor, link: Link, uncut: bool) -> None:
        self.grid, self.link, self.count, self.carried = grid, link, len(tokens), len(tokens)
        self.routing: Any = SimpleNamespace(tokens=tokens, own=tokens.cpu())
        self.memos: Any = None
        self.stage, self.uncut, self.stock = 0, uncut, False


@dataclass(frozen=True)
class _Case:
    """A layer's input: so many tokens, of the whole batch or of one row `alone`, and what is changed about them."""

    count: int
    alone: int | None = None
    tokens_changed: bool = False
    rows_changed_but: int | None = None
    reversed: bool = False


@dataclass(frozen=True)
class _Output:
    """A layer's output for one case: `streams` of the watched and shared tokens, and its self-attention `calls`."""

    streams: list[Tensor]
    calls: list[Any]


class LayerValidation:
    """Validates layers with `patches`, or else the adapter. `proven` gains the traces that hold at the real size."""

    def __init__(
        self, stage: Stage, patches: AppliedPatches | None, request: Validate, link: Link, prefetcher: Prefetcher
    ) -> None:
        self._stage, self._patches, self._request, self._link, self._prefetcher = (
            stage,
            patches,
            request,
            link,
            prefetcher,
        )
        self._patch_set, count = patches.patch_set if patches else None, request.grid.tokens
        many = torch.linspace(0, count - 1, min(_MANY, count)).long()
        self._watched = many[1::2][-_FEW:] if len(many) > 1 and request.split else many
        self._tokens = {len(tokens): tokens for tokens in (torch.arange(count), many, self._watched)}
        self._many, self._few = len(many), len(self._watched)
        self._inputs: dict[Any, Args] = {None: request.joint}  # by their row in the batch
        self._inputs.update(request.alone)
        self._args: dict[int | None, list[Args]] = {row: [] for row in self._inputs}
        self._entered: dict[_Case, tuple[Forward, list[Tensor], Tensor]] = {}
        self._outputs: dict[tuple[_Case, bool], _Output] = {}  # of the present layer, patched or not
        self._trace, self._skipped = Trace(()), set[str]()
        self.problems: list[Problem] = []
        self.proven: set[str] = set()

    def run(self) -> list[Problem]:
        for row in reversed(self._inputs) if self._request.layers else ():  # the whole batch goes last and validates
            with contextlib.suppress(Finished):
                hook = functools.partial(self._hook, row)
                self._stage.call(self._inputs[row], hook, self._patch_set, self._request.patching.inner, {})
        return self.problems

    def _hook(self, row: int | None, index: int, args: Args, extra: Args) -> Args:
        self._args[row].append({**args, "transformer_options": dict(args["transformer_options"])})
        if row is None and index in self._request.layers:
            self._link.check()
            self._index, self._extra, self._outputs = index, extra, {}
            with self._prefetcher.layer(index):
                try:
                    self._try_layer()
                except Exception as error:
                    if self._patches or is_out_of_memory(error):
                        raise
                    self.problems.append(TOKENS)  # a stock layer fails only because it was given a part of them
        if self.problems or index >= self._request.layers[-1]:
            raise Finished
        return args

    def _traced(self, count: int) -> Trace:
        with Trace(self._patches.code if self._patches else ()) as self._trace:
            self._output(_Case(count), True)
        return self._trace

    def _try_layer(self) -> None:
        """Validates a layer on few tokens. The real size is tried once for each trace, or always if size matters."""
        small, every = self._traced(self._many), self._request.grid.tokens
        output, way = self._output(_Case(self._many), True), small.digest(with_numbers=True)
        if not all(x.isfinite().all() for x in output.streams):
            self.problems.append(_NOT_FINITE)
        elif not output.calls and not self._patches:
            self.problems.append(AROUND)
        patch = patch_of(self._patch_set, self._stage.layers[self._index].hook)
        if block_sparse.recognises(patch) and self._request.sparse:
            self.problems.append(override.SPARSE)
        elif block_sparse.recognises(patch) and _BY_HEADS not in self.proven | self._request.proven:
            self.proven |= {_BY_HEADS} if override.splits_by_heads(patch, self._args[None][self._index]) else set()
        self._known = way in self._request.proven
        self._try_size(self._many)
        if not self.problems and every > self._many and not (self._known or way in self.proven | self._skipped):
            real = self._traced(every).digest(with_numbers=False)
            self._try_size(every)
            self._entered = {case: each for case, each in self._entered.items() if case.count < every}
            self.proven.add(way if real == small.digest(with_numbers=False) else way + real)
            self._skipped |= {way} if way + real in self._request.proven else set()

    def _try_size(self, count: int) -> None:
        split, rows = self._request.split, list[int | None](self._request.alone)
        if self.problems or all(self._holds(count, split, row) for row in rows or [None]):
            return
        self.problems.append(BRANCHES if rows and (not split or self._holds(count, True, None)) else TOKENS)

    def _holds(self, count: int, split: bool, row: int | None) -> bool:
        """Whether the watched tokens of this row stay the same when the others are taken away, and when they change.

        The first is as sharp as the second in fp32 on a CPU, and shows nothing new for a trace that holds at any size.
        """
        whole, like = _Case(count), self._output(_Case(count), True).streams[0]
        sharp, part = validate.is_exact(like) or not self._patches, _Case(self._few if split else count, row)
        if (sharp or row is not None or not self._known) and self._moves(whole, part, row, validate.across_sizes(like)):
            return False
        changed = functools.partial(_Case, count, tokens_changed=split, rows_changed_but=row)
        if sharp or not self._moves(whole, changed(reversed=split), row, validate.at_one_size(like)):
            return True
        # A kernel may round by a token's place, so that gets a wider margin.
        return not (
            self._moves(whole, changed(), row, validate.at_one_size(like))
            or self._moves(whole, _Case(count, reversed=True), None, torch.finfo(like.dtype).eps / 2)
        )

    def _moves(self, first: _Case, second: _Case, row: int | None, rounding: float) -> bool:
        def distance(patched: bool) -> float:
            try:
                outputs = [self._output(case, patched) for case in (first, second)]
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return math.inf
            got, expected = (
                [x[row : row + 1] if row is not None and len(x) > 1 else x for x in output.streams]
                for output in outputs
            )
            return validate.distance(got, expected) if outputs[0].calls == outputs[1].calls else math.inf

        if (moved := distance(True)) <= rounding or moved == math.inf or not self._patches:
            return moved > rounding
        with self._patches.taken_off():
            return not moved <= _MARGIN * distance(False) < math.inf

    def _enter(self, case: _Case) -> tuple[Forward, list[Tensor], Tensor]:
        """Returns a case's forward, its hidden state, and the places of the watched tokens in that."""
        tokens, request, device = self._tokens[case.count], self._request, self._link.device
        places = torch.searchsorted(tokens, self._watched).to(device)
        tokens, places = (tokens.flip(0), case.count - 1 - places) if case.reversed else (tokens, places)
        sample = _Sample(
            request.grid, tokens.to(device), self._link, case.count == request.grid.tokens and not case.reversed
        )
        forward = self._stage.adapter.forward(self._stage.network, sample, self._inputs[case.alone])
        hidden = forward.enter(self._args[case.alone][0])
        if request.alone:  # the branches begin with equal tokens, which would hide their mixing
            hidden = [torch.stack([x.roll(row, -1) for row, x in enumerate(hidden[0], case.alone or 0)]), *hidden[1:]]
        shared = torch.arange(hidden[0].shape[-2], device=device)
        places = torch.cat([shared[: forward.before], forward.before + places, shared[forward.before + case.count :]])
        if case.tokens_changed:
            hidden[0] = validate.others_changed(hidden[0], places, -2)
        return forward, [self._rows_changed(x, case) for x in hidden], places

    def _rows_changed(self, x: Any, case: _Case) -> Any:
        if case.rows_changed_but is None or not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim < 2:
            return x
        return validate.others_changed(x, case.rows_changed_but, 0) if len(x) > max(self._request.alone) else x

    def _output(self, case: _Case, patched: bool) -> _Output:
        if (case, patched) not in self._outputs:
            if case not in self._entered:
                self._entered[case] = self._enter(case)
            (forward, hidden, places), calls = self._entered[case], list[Any]()
            given, patch_set = self._args[case.alone][self._index], self._patch_set if patched else None
            args = {
                n: v if n in (*forward.own, forward.state) else self._rows_changed(v, case) for n, v in given.items()
            }
            left_out = () if patched or not self._patch_set else self._patch_set.options
            options = {name: value for name, value in args["transformer_options"].items() if name not in left_out}
            options[OVERRIDE] = functools.partial(self._attention, case, patched, forward, len(hidden[0]), calls)
            self._stage.watch.inside = None
            block = composed(patch_of(patch_set, self._stage.layers[self._index].hook), self._extra, forward)
            out = forward.layer(
                self._index, [x.clone() for x in hidden], args | {"transformer_options": options}, block
            )
            self._outputs[case, patched] = _Output(self._of_watched(out, places), calls)
        return self._outputs[case, patched]

    def _of_watched(self, streams: Sequence[Tensor], places: Tensor) -> list[Tensor]:
        """Returns the watched tokens of each stream, or all of a stream that the adapter says all ranks share."""
        shared = self._stage.adapter.forward.shared_streams
        cut = [x for n, x in enumerate(streams) if n not in shared and x.shape[-2:-1] == streams[0].shape[-2:-1]]
        return [x.index_select(-2, places) for x in cut] + [streams[n] for n in shared]

    def _attention(
        self,
        case: _Case,
        patched: bool,
        forward: Forward,
        batch: int,
        calls: list[Any],
        stock: Callable[..., Tensor],
        *args: Any,
        **kw: Any,
    ) -> Tensor:
        watch = self._stage.watch
        user = self._patch_set.options.get(OVERRIDE, watch.kernel) if self._patch_set and patched else None
        asked = AttentionArgs(stock, user, args[:3], args[3:], kw)
        q, k, v = asked.qkv
        if asked.patched and patched and case == _Case(case.count):
            with self._trace.paused():
                self._try_override(asked, case.count)
        if watch.inside is None:
            return stock(*args, **kw)
        calls.append((q.shape[1], k.shape[2] - case.count))
        if asked.masks(forward.before, case.count) or len(q) not in (1, batch):
            raise ValueError("the exchange cannot follow this call")
        return asked.result(q if watch.inside == "from_shared" else (q + k + v) / 3)

    def _try_override(self, asked: AttentionArgs, count: int) -> None:
        request, inside, (q, k, _) = self._request, self._stage.watch.inside, asked.qkv
        if count == self._many:
            self.problems += override.heads_and_branches(asked, request.split and inside is not None, request.alone)
        if inside is None and request.split and q.shape[2] >= count > 1:
            self.problems += override.queries(asked)
        if inside == "self" and request.sparse and count == self._many and self._index == request.layers[-1]:
            self.problems += override.sparsity(asked, k.shape[2] - count + request.grid.tokens)
