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


def _checksum(streams: Sequence[Tensor], values: Any) -> int:
    check = zlib.crc32(json.dumps([values, [(str(each.dtype), list(each.shape)) for each in streams]]).encode())
    for each in streams:
        check = zlib.crc32(as_bytes(each).numpy().data, check)
    return check


def write(path: Path, streams: Sequence[Tensor], values: Mapping[str, Any], metadata: Mapping[str, Any]) -> Path:
    """Saves the picture's latents and any sound's, with the LATENT's other `values` and the video's `metadata`."""
    streams = [each.to("cpu", copy=True, memory_format=torch.contiguous_format) for each in streams]
    label = {"version": VERSION, "values": values, "crc32": _checksum(streams, values)}
    texts = {key: json.dumps(value) for key, value in {**metadata, _LABEL: label}.items()}
    with files.replacing(path, durable=True) as partial:
        partial.write_bytes(safetensors.torch.save(dict(zip(_STREAMS, streams, strict=False)), texts))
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
            streams = [file.get_tensor(name).clone() for name in _STREAMS[: len(file.keys())]]
        if label["crc32"] == _checksum(streams, label["values"]) and streams[0].ndim == 5:
            return streams, dict(label["values"])
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, RuntimeError, safetensors.SafetensorError):
        pass
    raise damaged
