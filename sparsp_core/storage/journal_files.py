"""The journal's files: safetensors with a checksum, which are whole or read as None."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from sparsp_core import files
from sparsp_core.transport.message import as_bytes


@dataclass(frozen=True)
class Entry:
    """One file's tensors and JSON `facts`. Version 1 has the one tensor `latents` and the one fact `calls`."""

    tensors: dict[str, Tensor]
    facts: dict[str, Any]
    version: int = 2

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def _label(name: str, entry: Entry) -> str:
    first = entry.version == 1
    check = zlib.crc32(f"{name} {entry.facts['calls'] if first else json.dumps(entry.facts)}".encode())
    for key, tensor in sorted(entry.tensors.items()):
        check = zlib.crc32(f"{'' if first else key} {tensor.dtype} {tuple(tensor.shape)}".encode(), check)
        check = zlib.crc32(as_bytes(tensor).numpy().data, check)
    return json.dumps({"version": entry.version, **entry.facts, "crc32": check})


def write(path: Path, entry: Entry, durable: bool) -> None:
    # Views of one tensor are cloned, because safetensors refuses tensors that share memory.
    tensors = {key: tensor.cpu().contiguous() for key, tensor in entry.tensors.items()}
    tensors = {key: t if t.nbytes == t.untyped_storage().nbytes() else t.clone() for key, t in tensors.items()}
    data = safetensors.torch.save(tensors, {"sparsp": _label(path.stem, Entry(tensors, entry.facts, entry.version))})
    with files.replacing(path, durable=durable, private=True) as partial:
        partial.write_bytes(data)


def read(path: Path, version: int) -> Entry | None:
    try:
        data = path.read_bytes()
        label = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["sparsp"]
        facts = {key: value for key, value in dict(json.loads(label)).items() if key not in ("version", "crc32")}
        entry = Entry(safetensors.torch.load(data), facts, version)
        whole = label == _label(path.stem, entry) and (version > 1 or list(entry.tensors) == ["latents"])
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, safetensors.SafetensorError):
        return None
    return entry if whole else None
