"""Finds a model's tensors in its own file, so that workers can map them there and no copy is made."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsp_core.transport.message import as_bytes
from sparsp_core.transport.regions import File

_SAMPLES, _SAMPLE_BYTES = 8, 4096


def _slice(tensor: Tensor) -> Any:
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
        mapped = [tensor for tensor in tensors if tensor.ndim > 1 and _slice(tensor)]
        if not mapped or not getattr(patcher, "cached_patcher_init", None):
            return
        handle = _slice(mapped[0]).file_ref
        mapped = [tensor for tensor in mapped if _slice(tensor).file_ref is handle]
        with contextlib.suppress(OSError, TypeError, LookupError, ValueError):  # another loader's arguments may differ
            file = File.at(str(patcher.cached_patcher_init[1][0]))
            content = file.map()
            samples = ((as_bytes(t)[:_SAMPLE_BYTES], _slice(t).offset) for t in mapped[:: len(mapped) // _SAMPLES + 1])
            if all(torch.equal(ours, content[start : start + len(ours)]) for ours, start in samples):
                self.file, self._handle = file, handle

    def locate(self, tensor: Tensor) -> int | None:
        place = _slice(tensor) if self.file else None
        return place.offset if place and place.file_ref is self._handle else None
