"""Workers whose link is as slow as a benchmark asks. It needs only torch."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sparsp_core.pool.requests import Request, serves
from sparsp_core.transport.link import Link
from sparsp_core.transport.wiring import HOST


@dataclass(frozen=True)
class Throttle(Request[None]):
    """What a worker may send to the others from now on, or None for no limit. Several readers share one message."""

    bytes_per_second: float | None


class _RateLimiter:
    """Hands each message to the real link at the time when a slow one would have finished with it."""

    def __init__(self, send: Callable[..., None]) -> None:
        self.bytes_per_second: float | None = None
        self._send, self._free_at = send, 0.0
        self._due: queue.SimpleQueue[tuple[float, Callable[[], None]]] = queue.SimpleQueue()
        threading.Thread(target=self._send_all, daemon=True).start()

    def __call__(
        self, readers: Iterable[int], tag: str, body: Any = None, tensors: Sequence[Tensor] = (), **options: Any
    ) -> None:
        peers = set(readers)
        send = functools.partial(self._send, peers, tag, body, tensors, **options)
        if not self.bytes_per_second or peers <= {HOST}:
            send()
            return
        seconds = sum(tensor.nbytes for tensor in tensors) / self.bytes_per_second
        self._free_at = max(self._free_at, time.perf_counter()) + seconds
        self._due.put((self._free_at, send))

    def _send_all(self) -> None:
        while True:
            due, send = self._due.get()
            time.sleep(max(0.0, due - time.perf_counter()))
            send()


class SlowLink:
    """A mixin for a worker's service. It changes nothing until the first Throttle."""

    link: Link
    _limiter: _RateLimiter | None = None

    @serves(Throttle)
    def throttle(self, request: Throttle) -> None:
        if self._limiter is None:
            self._limiter = self.link.mesh.send = _RateLimiter(self.link.mesh.send)  # type: ignore[method-assign]
        self._limiter.bytes_per_second = request.bytes_per_second
