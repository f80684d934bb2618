"""Copies between a device and the rings. All of the transport's CUDA calls are here."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterable

import torch

_PORTABLE = 1  # cudaHostRegisterPortable


def pin(rings: torch.Tensor) -> None:
    """Pins the rings, so that the card's copy engines can reach them. Without it, copies are right but slower."""
    cudart = torch.cuda.cudart()
    if int(cudart.cudaHostRegister(rings.data_ptr(), rings.numel(), _PORTABLE)):
        logging.warning("Could not pin the shared memory; transfers will be slower.")
        with contextlib.suppress(RuntimeError):  # the next kernel would report the failure as its own
            torch.zeros(1, device="cuda").add_(1).item()


def mark_ready(tensors: Iterable[torch.Tensor]) -> torch.cuda.Event | None:
    """Records an event after the work that this thread has queued so far, if any of the tensors is on a card."""
    for tensor in tensors:
        if tensor.is_cuda:
            event: torch.cuda.Event = torch.cuda.current_stream(tensor.device).record_event()
            return event
    return None


def claim(tensors: Iterable[torch.Tensor]) -> None:
    """Keeps received tensors, which were allocated on a side stream, until this thread's stream is done with them."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


class SideStream:
    """A stream whose work waits for no compute, unless it is told to, and holds up none."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def enter(self) -> None:
        torch.cuda.set_stream(self._stream)

    def follow(self, event: torch.cuda.Event) -> None:
        self._stream.wait_event(event)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        target.copy_(source, non_blocking=True)
        return target.is_cuda or source.is_cuda

    def mark(self) -> torch.cuda.Event:
        return self._stream.record_event()


def side_stream(device: torch.device) -> SideStream | None:
    return SideStream(device) if device.type == "cuda" else None


class Copier:
    """Makes copies in one direction. On a card they are only queued, so that its copy engine always has the next one.

    A thread of its own waits for them, and does in order what has to follow. On a CPU everything happens at once.
    """

    def __init__(self, device: torch.device, fail: Callable[[Exception], None]) -> None:
        self._stream = side_stream(device)
        self._waiting: queue.SimpleQueue[tuple[torch.cuda.Event | None, Callable[[], None]] | None] = (
            queue.SimpleQueue()
        )
        if self._stream:
            threading.Thread(target=self._finish_all, args=(fail,), name="sparsp-finish", daemon=True).start()

    def enter(self) -> None:
        """Makes the side stream this thread's current one. Each thread that copies calls this first."""
        if self._stream:
            self._stream.enter()

    def follow(self, ready: torch.cuda.Event | None) -> None:
        """Holds later copies back, on the card, until the event."""
        if self._stream and ready is not None:
            self._stream.follow(ready)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        """Starts a copy, and returns whether it may still be under way."""
        if self._stream:
            return self._stream.copy(target, source)
        target.copy_(source)
        return False

    def then(self, action: Callable[[], None], *, wait: bool) -> None:
        """Runs an action after the earlier ones and, with `wait`, after all that is queued.

        Without it the card is not asked anything, so a worker whose card has failed can still say so.
        """
        if self._stream:
            self._waiting.put((self._stream.mark() if wait else None, action))
        else:
            action()

    def close(self) -> None:
        self._waiting.put(None)

    def _finish_all(self, fail: Callable[[Exception], None]) -> None:
        try:
            while (entry := self._waiting.get()) is not None:
                if entry[0] is not None:
                    entry[0].synchronize()
                entry[1]()
                del entry  # it may hold tensors
        except Exception as error:
            fail(error)
