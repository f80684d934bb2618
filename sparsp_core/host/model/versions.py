"""Tells when a model's weights or LoRAs have changed in place, or with the file that they are mapped from."""

import contextlib
import weakref
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsp_core.host.model import gguf, loras, source, twins
from sparsp_core.host.model.parcel import leaves
from sparsp_core.weights.checksum import checksums, sample

_seen: "weakref.WeakKeyDictionary[Any, tuple[Any, int]]" = weakref.WeakKeyDictionary()  # checksums, and changes


def _plain(value: Any) -> list[Tensor]:
    """A quantised tensor is a tensor of values and others of scales."""
    if hasattr(value, "__tensor_flatten__"):
        return [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    return [gguf.raw(value)] if isinstance(value, Tensor) and not value.is_meta else []


def _file(patcher: Any) -> Any:
    with contextlib.suppress(AttributeError, OSError, TypeError, LookupError, ValueError):
        status = Path(patcher.cached_patcher_init[1][0]).stat()
        return status.st_size, status.st_mtime_ns
    return None


def of_weights(patcher: Any) -> int:
    """How often the weights without LoRAs have changed since they were first seen.

    Any node may have written to them, so all are read. Those that are mapped read-only change only with their file.
    """
    twin, read, mapped = twins.unpatched(patcher), [], False
    for module in getattr(twin, "diffusion_model", twin).modules():
        for value in (*module._parameters.values(), *module._buffers.values()):
            for tensor in _plain(value):
                mapped |= (read_only := gguf.is_quantised(value) or bool(source.place_in_file(tensor)))
                read.append(sample(tensor) if read_only else tensor)
    now = checksums(read), mapped and _file(patcher)
    earlier, changes = _seen.get(patcher.model, (now, 0))
    _seen[patcher.model] = now, (changes := changes + (now != earlier))
    return changes


def of_loras(patcher: Any) -> str:
    described = (loras.describe(each) or each for each in patcher.patches.values())
    tensors = [leaf for leaf in leaves(list(described)) if type(leaf) in (Tensor, torch.nn.Parameter)]
    return f"{zlib.crc32(repr(checksums(tensors)).encode()):x}"
