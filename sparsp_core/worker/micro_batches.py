"""Runs a rank's layers on a few micro-batches of its tokens in turn, so that the link works behind all the compute.

Each micro-batch runs ComfyUI's own layer as a coroutine that pauses at the exchange. When attention is done, the first
finishes that layer and begins the next, and sends its heads while the second does the same.
"""

import contextlib
import functools
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.exchanges.whole import WholeExchange, even_parts
from sparsp_core.attention.rank import Rank
from sparsp_core.models.adapter import Args, Attend, Forward
from sparsp_core.out_of_memory import reraising_memory_errors
from sparsp_core.weights.prefetch import Prefetcher
from sparsp_core.worker.override import AttentionWatch, Override

BlockFor = Callable[[Forward], Callable[[Args], Args]]  # gives a layer for one micro-batch


class _Cancelled(BaseException):
    """Unwinds a paused micro-batch."""


@functools.cache
def _thread(number: int) -> ThreadPoolExecutor:
    """Threads last, since cuBLAS and cuDNN keep their handles and plans for each thread."""
    return ThreadPoolExecutor(1, f"sparsp-batch-{number}", torch.set_num_threads, (torch.get_num_threads(),))


class _Coroutine:
    """Runs functions on a thread of its own, but only while its caller waits."""

    def __init__(self, number: int) -> None:
        self._number, self.paused = number, False
        self._go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._stopped: queue.SimpleQueue[bool | BaseException] = queue.SimpleQueue()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            with torch.inference_mode(), reraising_memory_errors():
                work()
        except BaseException as error:
            self._stopped.put(error)
        else:
            self._stopped.put(False)

    def _wait(self) -> None:
        event = self._stopped.get()
        self.paused = event is True
        if isinstance(event, BaseException):
            try:
                raise event
            finally:
                del event  # or the error and its traceback would hold each other, and with them the layer's tensors

    def start(self, work: Callable[[], None]) -> None:
        _thread(self._number).submit(self._run, work)
        self._wait()

    def resume(self, go_on: bool = True) -> None:
        self._go_on.put(go_on)
        self._wait()

    def pause(self) -> None:
        """Called by the function that is running."""
        self._stopped.put(True)
        if not self._go_on.get():
            raise _Cancelled


class _MicroRank(Rank):
    """A part of a rank's tokens, which an adapter takes for a rank."""

    def __init__(self, rank: Rank, rows: slice, attend_whole: Callable[..., Tensor]) -> None:
        vars(self).update(vars(rank), attend_whole=attend_whole)
        self.routing: Any = SimpleNamespace(tokens=rank.routing.tokens[rows], own=rank.routing.own[rows])
        self.count = self.carried = rows.stop - rows.start
        self.stage = max(1, rank.stage)  # like a later stage, it is handed tokens that are embedded already


class MicroBatches:
    """One model call's micro-batches. It must be closed, which unwinds those that are paused."""

    def __init__(self, forward: Forward, args: Args, watch: AttentionWatch, prefetcher: Prefetcher, user: Any) -> None:
        """`forward` is the whole rank's, `args` are the first layer's, and `user` is the workflow's override."""
        self._whole, self._watch, self._prefetcher = forward, watch, prefetcher
        rank = self._rank = forward.rank
        self._batching = rank.model_call.micro_batching
        self._sizes = even_parts(rank.count, self._batching.count)
        self._coroutines = [_Coroutine(number) for number in range(len(self._sizes))]
        self._overrides: list[Override] = []
        for number, size in enumerate(self._sizes):
            rows = slice(first := sum(self._sizes[:number]), first + size)
            part = _MicroRank(rank, rows, functools.partial(self._attend_whole, number))
            (own := type(forward)(forward.network, part, forward.inputs)).enter(args)
            self._overrides.append(Override(watch, part, own, lambda: 0, user, whole=True))
        self._hidden: list[list[Tensor]] = []
        self._running = 0
        self._due: tuple[WholeExchange, Attend] | None = None
        self._weights = contextlib.ExitStack()  # of the layer that the later micro-batches are still in

    def override(self, *args: Any, **kwargs: Any) -> Tensor:
        """The attention override of the micro-batch that is running."""
        return self._overrides[self._running](*args, **kwargs)

    def _attend_whole(self, number: int, qkv: Sequence[Tensor], attend: Attend, before: int, shared: bool) -> Tensor:
        heads = qkv[0].shape[1]
        exchange = (
            self._due[0] if number and self._due else self._rank.whole_exchange(self._batching, heads, before, shared)
        )
        self._rank.send_for_whole(exchange, qkv)
        self._due = exchange, attend
        with self._watch.set_aside():
            self._coroutines[number].pause()
        self._running = number
        return exchange.result(number)

    def _is_cut(self, hidden: Sequence[Tensor]) -> Iterator[bool]:
        shared = self._whole.shared_streams
        return (n not in shared and x.shape[-2:-1] == hidden[0].shape[-2:-1] for n, x in enumerate(hidden))

    def divide(self, hidden: Sequence[Tensor]) -> None:
        """Take the rank's tokens. Each micro-batch gets copies, since layers work in place."""
        before, self._hidden = self._whole.before, [[] for _ in self._sizes]
        for x, cut in zip(hidden, self._is_cut(hidden), strict=True):
            if cut:
                head, *parts, tail = x.split([before, *self._sizes, x.shape[-2] - before - self._rank.count], -2)
            for number, own in enumerate(self._hidden):
                own.append(torch.cat([head, parts[number], tail], -2) if cut else x.clone())

    def joined(self) -> list[Tensor]:
        """Finish the last layer, and return the rank's tokens."""
        self._finish_layer()
        before, hidden, self._hidden = self._whole.before, self._hidden, []
        found = []
        for parts, cut in zip(zip(*hidden, strict=True), self._is_cut(hidden[0]), strict=True):
            if cut:
                own = [x.narrow(-2, before, size) for x, size in zip(parts, self._sizes, strict=True)]
                head, _, tail = parts[0].tensor_split([before, before + self._sizes[0]], -2)
            found.append(torch.cat([head, *own, tail], -2) if cut else parts[0])
        return found

    def _finish(self, coroutine: _Coroutine) -> None:
        if coroutine.paused:
            coroutine.resume()
        if coroutine.paused:
            raise RuntimeError("A layer called attention more often for some tokens than for others.")

    def _finish_layer(self) -> None:
        for coroutine in self._coroutines:
            self._finish(coroutine)
        self._weights.close()

    def _run(self, number: int, index: int, args: Args, block: BlockFor) -> None:
        self._running, forward = number, self._overrides[number].forward
        self._hidden[number] = forward.layer(index, self._hidden[number], args, block(forward))

    def layer(self, index: int, args: Args, block: BlockFor) -> None:
        """Take the first micro-batch through a layer, and the others as far as its last attention."""
        if not self._prefetcher.holds_two_layers:
            self._finish_layer()
        weights = contextlib.ExitStack()
        weights.enter_context(self._prefetcher.layer(index))
        for number, coroutine in enumerate(self._coroutines):
            self._finish(coroutine)
            if number + 1 == len(self._coroutines):
                self._weights.close()
            # The model changes its options from layer to layer.
            own = args | {"transformer_options": dict(args["transformer_options"])}
            coroutine.start(functools.partial(self._run, number, index, own, block))
        self._weights = weights
        first, *others = self._coroutines
        while first.paused:
            assert self._due
            (exchange, attend), self._due = self._due, None
            exchange.attend(attend)
            first.resume()
            for coroutine in others if first.paused else ():
                coroutine.resume()

    def close(self) -> None:
        for coroutine in self._coroutines:
            with contextlib.suppress(_Cancelled):
                if coroutine.paused:
                    coroutine.resume(go_on=False)
        self._hidden, self._overrides, self._due = [], [], None
