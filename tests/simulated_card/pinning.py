"""Pinned RAM, and as much of the CUDA runtime as pins it."""

import threading
from pathlib import Path

import torch

from tests.simulated_card import process, streams

_INVALID_VALUE, _ALREADY_REGISTERED, _NOT_REGISTERED = 1, 712, 713
_RANGES = {}  # each one's size, by its address
_thread = threading.local()


def raise_pending_error():
    """A call of the runtime that failed makes the thread's next kernel fail too."""
    if code := _thread.__dict__.pop("error", 0):
        raise torch.AcceleratorError(f"CUDA error {code}, left behind by an earlier call")


def pinned_end(tensor):
    """Where the pinned range ends in which this tensor begins, or None."""
    address = tensor.data_ptr()
    return next((start + size for start, size in list(_RANGES.items()) if start <= address < start + size), None)


def is_pinned(tensor, device=None):
    return tensor.is_cpu and pinned_end(tensor) is not None


def _is_writable(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, rights = line.split()[:2]
        start, stop = (int(each, 16) for each in addresses.split("-"))
        if start <= address < stop:
            return "w" in rights
    return False


class Runtime:
    def cudaHostRegister(self, address, size, flags):
        if any(start < address + size and address < start + length for start, length in list(_RANGES.items())):
            _thread.error = _ALREADY_REGISTERED
        elif not size or not _is_writable(address):
            _thread.error = _INVALID_VALUE
        else:
            _RANGES[address] = size
            process.usage.pinned_bytes += size
            return 0
        return _thread.error

    def cudaHostUnregister(self, address):
        streams.synchronize()
        if address not in _RANGES:
            _thread.error = _NOT_REGISTERED
            return _thread.error
        process.usage.pinned_bytes -= _RANGES.pop(address)
        return 0
