"""Tells when a model's weights or LoRAs have changed in place, or with the file that they are mapped from."""

import contextlib
import weakref
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsp_core.host.model import gguf, loras, source, twins
from sparsp_core.host.model.parcel import leaves
from sparsp_core.weights.checksum import checksums, sample


@dataclass
class _Seen:
    samples: Any
    whole: list[int]
    patchers: "weakref.WeakSet[Any]"
    changes: int = 0


_seen: "weakref.WeakKeyDictionary[Any, _Seen]" = weakref.WeakKeyDictionary()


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

    All of them are read for a MODEL that is new, since a node has just had them in its hands. Otherwise a sample of
    each is, and so it is of those that are mapped from a file and cannot be written.
    """
    twin = twins.unpatched(patcher)
    modules = getattr(twin, "diffusion_model", twin).modules()
    own = (value for module in modules for value in (*module._parameters.values(), *module._buffers.values()))
    tensors = [tensor for value in own for tensor in _plain(value)]
    writable = [tensor for tensor in tensors if not source.place_in_file(tensor)]
    samples = checksums(list(map(sample, tensors))), len(writable) < len(tensors) and _file(patcher)
    if (seen := _seen.get(patcher.model)) is None:
        seen = _seen[patcher.model] = _Seen(samples, checksums(writable), weakref.WeakSet([patcher]))
    elif samples != seen.samples or patcher not in seen.patchers:
        whole = checksums(writable)
        seen.changes += (samples, whole) != (seen.samples, seen.whole)
        seen.samples, seen.whole = samples, whole
        seen.patchers.add(patcher)
    return seen.changes


def of(patcher: Any) -> str:
    described = (loras.describe(each) or each for each in patcher.patches.values())
    tensors = [leaf for leaf in leaves(list(described)) if type(leaf) in (Tensor, torch.nn.Parameter)]
    return f"{of_weights(patcher)}.{zlib.crc32(repr(checksums(tensors)).encode()):x}"
