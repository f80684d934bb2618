"""Copies between a device and the rings. All of the transport's CUDA calls are here."""

import contextlib
import logging
from collections.abc import Iterable

import torch

_PORTABLE = 1  # cudaHostRegisterPortable


def pin(rings: torch.Tensor) -> None:
    """Let the card's copy engines reach the rings. Without it, copies are right but slower."""
    cudart = torch.cuda.cudart()
    if int(cudart.cudaHostRegister(rings.data_ptr(), rings.numel(), _PORTABLE)):
        logging.warning("Could not pin the shared memory; transfers will be slower.")
        with contextlib.suppress(RuntimeError):  # the next kernel would report the failure as its own
            torch.zeros(1, device="cuda").add_(1).item()


def mark_ready(tensors: Iterable[torch.Tensor]) -> torch.cuda.Event | None:
    """An event after the work that this thread has queued so far, if any of the tensors is on a card."""
    for tensor in tensors:
        if tensor.is_cuda:
            event: torch.cuda.Event = torch.cuda.current_stream(tensor.device).record_event()
            return event
    return None


def claim(tensors: Iterable[torch.Tensor]) -> None:
    """Keep received tensors, which were allocated on a side stream, until this thread's stream is done with them."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def use_side_stream(device: torch.device) -> None:
    """Give this thread a stream of its own. Its blocking copies then wait for no compute and hold up none."""
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream(device))
