"""A take: a finished video's latents, in one file beside it. docs/contributing/formats.md gives the format."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from sparsp_core import files, limits
from sparsp_core.errors import InputError
from sparsp_core.transport.message import as_bytes

SUFFIX, VERSION = ".take", 1
_LABEL, _STREAMS = "sparsp_take", ("picture", "sound")


def _checksum(tensors: Mapping[str, Tensor], values: Any) -> int:
    ordered = [tensors[name] for name in sorted(tensors)]
    check = zlib.crc32(json.dumps([values, [(str(each.dtype), list(each.shape)) for each in ordered]]).encode())
    for each in ordered:
        check = zlib.crc32(as_bytes(each).numpy().data, check)
    return check


def write(path: Path, streams: Sequence[Tensor], values: Mapping[str, Any], metadata: Mapping[str, Any]) -> Path:
    """Saves the picture's latents and any sound's, with the LATENT's other `values` and the video's `metadata`."""
    given = dict(zip(_STREAMS, streams, strict=False)) | {k: v for k, v in values.items() if isinstance(v, Tensor)}
    tensors = {name: each.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, each in given.items()}
    plain = {key: value for key, value in values.items() if key not in tensors}
    label = {"version": VERSION, "values": plain, "crc32": _checksum(tensors, plain)}
    texts = {key: json.dumps(value) for key, value in {**metadata, _LABEL: label}.items()}
    with files.replacing(path, durable=True) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, texts))
    return path


def read(path: Path) -> tuple[list[Tensor], dict[str, Any]]:
    """Returns what `write` was given as `streams` and `values`."""
    limits.at_most(f"The size of {path.name} in bytes", path.stat().st_size, limits.LATENT_BYTES, "It is not a take.")
    damaged = InputError(f"{path.name} is damaged, or is not a take. Copy it again from where the video was made.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            if _LABEL not in (texts := file.metadata() or {}):
                raise InputError(f"{path.name} is not a take. Choose a {SUFFIX} file that a SparSP sampler saved.")
            if (label := json.loads(texts[_LABEL]))["version"] > VERSION:
                raise InputError(f"{path.name} was saved by a later SparSP. Update the pack to open it.")
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        if label["crc32"] == _checksum(tensors, label["values"]) and tensors["picture"].ndim == 5:
            return [tensors.pop(name) for name in _STREAMS if name in tensors], label["values"] | tensors
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, RuntimeError, safetensors.SafetensorError):
        pass
    raise damaged
