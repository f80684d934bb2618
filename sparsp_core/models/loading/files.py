"""Finds where a model's weights lie in the file that they are mapped from, and whether they have changed."""

import contextlib
import weakref
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from sparsp_core import comfy_compat
from sparsp_core.comfy_compat import place_in_file
from sparsp_core.models.loading import gguf, loras, shallow_copy
from sparsp_core.transport.message import as_bytes
from sparsp_core.transport.regions import File
from sparsp_core.transport.values import leaves
from sparsp_core.weights.checksum import checksums, sample


class SourceFile:
    """The file that a model's weights are mapped from. `file` is None unless it still holds what the host mapped."""

    def __init__(self, patcher: Any, tensors: Sequence[Tensor]) -> None:
        self.file: File | None = None
        self._handle = None
        mapped = [tensor for tensor in tensors if place_in_file(tensor)]
        if not mapped or not (loader := comfy_compat.loaded_from(patcher)):
            return
        handle = place_in_file(mapped[0]).file_ref
        mapped = [tensor for tensor in mapped if place_in_file(tensor).file_ref is handle]
        with contextlib.suppress(OSError, TypeError, LookupError, ValueError):  # another loader's arguments may differ
            file = File.at(str(loader[1][0]))
            content = file.map()
            status = Path(file.path).stat()  # a file that is older than this process is still the one that it loaded
            part = as_bytes if max(status.st_mtime, status.st_ctime) > psutil.Process().create_time() else sample
            if all(part(t).equal(part(content[place_in_file(t).offset :][: t.nbytes])) for t in mapped):
                self.file, self._handle = file, handle

    def locate(self, tensor: Tensor) -> int | None:
        place = place_in_file(tensor) if self.file else None
        return place.offset if place and place.file_ref is self._handle else None


_seen: "weakref.WeakKeyDictionary[Any, tuple[Any, int]]" = weakref.WeakKeyDictionary()  # checksums, and changes


def _plain(value: Any) -> list[Tensor]:
    """Returns the plain tensors in a value. A quantised tensor has one of values and others of scales."""
    if hasattr(value, "__tensor_flatten__"):
        return [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    return [gguf.raw(value)] if isinstance(value, Tensor) and not value.is_meta else []


def _file(patcher: Any) -> Any:
    with contextlib.suppress(AttributeError, OSError, TypeError, LookupError, ValueError):
        status = Path(comfy_compat.loaded_from(patcher)[1][0]).stat()
        return status.st_size, status.st_mtime_ns
    return None


def of_weights(patcher: Any) -> int:
    """Returns how often the weights without LoRAs have changed since they were first seen.

    Any node may have written to them, so all are read. Those that are mapped read-only change only with their file.
    """
    replica, read, mapped = shallow_copy.unpatched(patcher), [], False
    for module in getattr(replica, "diffusion_model", replica).modules():
        for value in (*module._parameters.values(), *module._buffers.values()):
            for tensor in _plain(value):
                mapped |= (read_only := gguf.is_quantised(value) or bool(comfy_compat.place_in_file(tensor)))
                read.append(sample(tensor) if read_only else tensor)
    now = checksums(read), mapped and _file(patcher)
    earlier, changes = _seen.get(patcher.model, (now, 0))
    _seen[patcher.model] = now, (changes := changes + (now != earlier))
    return changes


def of_loras(patcher: Any) -> str:
    described = (loras.describe(each) or each for each in patcher.patches.values())
    tensors = [leaf for leaf in leaves(list(described)) if type(leaf) in (Tensor, torch.nn.Parameter)]
    return f"{zlib.crc32(repr(checksums(tensors)).encode()):x}"
