"""Memory that the host and its workers map together: an unnamed region, or a file that they only read."""

import mmap
import os
import secrets
import sys
import tempfile
import warnings
import weakref
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sparsp_core.transport.values import record
from sparsp_core.transport.wiring import map_named


def _as_tensor(mapping: mmap.mmap) -> Tensor:
    with warnings.catch_warnings(), torch.inference_mode(False):  # any thread may write to it, in any mode
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(mapping, dtype=torch.uint8)


@record
@dataclass(frozen=True)
class Address:
    """Where another process finds a region, for as long as the `Region` exists."""

    name: str
    size: int

    def map(self) -> Tensor:
        if sys.platform == "win32":
            return _as_tensor(map_named(self.name, self.size))
        with Path(self.name).open("r+b") as file:
            return _as_tensor(mmap.mmap(file.fileno(), self.size))


class Region:
    """Shared memory that the system takes back when its last mapping goes. It does not count against /dev/shm."""

    def __init__(self, size: int) -> None:
        if sys.platform == "win32":
            name = f"sparsp-{secrets.token_hex(16)}"
        else:
            if hasattr(os, "memfd_create"):
                descriptor = os.memfd_create("sparsp-weights")
                name = f"/proc/{os.getpid()}/fd/{descriptor}"
            else:
                descriptor, name = tempfile.mkstemp(prefix="sparsp-")
                weakref.finalize(self, Path(name).unlink)
            weakref.finalize(self, os.close, descriptor)
            os.ftruncate(descriptor, size)
        self.address = Address(name, size)
        self.memory = self.address.map()


@record
@dataclass(frozen=True)
class File:
    """A file's path, size and time of change, by which another process maps the same content."""

    path: str
    size: int
    modified: int

    @classmethod
    def at(cls, path: str) -> "File":
        status = Path(path).stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    def map(self) -> Tensor:
        """Maps the file read-only, because Windows would charge each process for the whole of a writable view."""
        with Path(self.path).open("rb") as file:
            if File.at(self.path) != self:
                raise OSError(f"{self.path} has changed since ComfyUI loaded it. Unload the models and run again.")
            return _as_tensor(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
