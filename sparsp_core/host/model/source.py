"""Finds a model's tensors in its own file, so that workers can map them there and no copy is made."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from sparsp_core.transport.message import as_bytes
from sparsp_core.transport.regions import File
from sparsp_core.weights.checksum import sample


def place_in_file(tensor: Tensor) -> Any:
    """Under dynamic VRAM, the host maps the file itself and notes each tensor's place on its storage."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.is_contiguous()
    place = getattr(tensor.untyped_storage(), "_comfy_tensor_file_slice", None) if plain else None
    usable = place and 0 < place.size == tensor.nbytes and place.offset % tensor.dtype.itemsize == 0
    return place if usable else None


class Source:
    """`file` is None unless the file that the loader named still holds what the host mapped."""

    def __init__(self, patcher: Any, tensors: Sequence[Tensor]) -> None:
        self.file: File | None = None
        self._handle = None
        mapped = [tensor for tensor in tensors if place_in_file(tensor)]
        if not mapped or not getattr(patcher, "cached_patcher_init", None):
            return
        handle = place_in_file(mapped[0]).file_ref
        mapped = [tensor for tensor in mapped if place_in_file(tensor).file_ref is handle]
        with contextlib.suppress(OSError, TypeError, LookupError, ValueError):  # another loader's arguments may differ
            file = File.at(str(patcher.cached_patcher_init[1][0]))
            content = file.map()
            status = Path(file.path).stat()  # a file that is older than this process is still the one that it loaded
            part = as_bytes if max(status.st_mtime, status.st_ctime) > psutil.Process().create_time() else sample
            if all(part(t).equal(part(content[place_in_file(t).offset :][: t.nbytes])) for t in mapped):
                self.file, self._handle = file, handle

    def locate(self, tensor: Tensor) -> int | None:
        place = place_in_file(tensor) if self.file else None
        return place.offset if place and place.file_ref is self._handle else None
