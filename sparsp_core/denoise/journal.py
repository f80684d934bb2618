"""What a run has done so far, on disk: its finished blocks, and the passes that the others rest on.

docs/recovery.md gives the format.
"""

import contextlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from sparsp_core.transport.message import as_bytes

VERSION = 1
KEPT_BYTES = 20 << 30
_PASS = re.compile(r"pass-([0-9]+)-([0-9]+)\.safetensors")


class JournalError(OSError):
    """The journal could not be written."""


def _label(name: str, tensor: Tensor, calls: int) -> str:
    check = zlib.crc32(f"{name} {calls} {tensor.dtype} {tuple(tensor.shape)}".encode())
    return json.dumps({"version": VERSION, "calls": calls, "crc32": zlib.crc32(as_bytes(tensor).numpy().data, check)})


class Journal:
    """A file that is missing, torn or not ours reads as None."""

    def __init__(self, root: Path, job: str) -> None:
        self.folder = root / job[:32]
        names = (_PASS.fullmatch(path.name) for path in self.folder.glob("pass-*"))
        self._passes = {(int(name[1]), int(name[2])) for name in names if name}

    def _write(self, name: str, tensor: Tensor, calls: int, durable: bool) -> None:
        tensor, partial = tensor.cpu().contiguous(), self.folder / "partial"
        data = safetensors.torch.save({"latents": tensor}, {"sparsp": _label(name, tensor, calls)})
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(self.folder / f"{name}.safetensors")
        except OSError as error:
            raise JournalError(f"Could not write the journal: {error}.") from error

    def _read(self, name: str) -> tuple[Tensor, int] | None:
        try:
            data = (self.folder / f"{name}.safetensors").read_bytes()
            label = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["sparsp"]
            tensor, calls = safetensors.torch.load(data)["latents"], json.loads(label)["calls"]
        except (OSError, ValueError, LookupError, TypeError, RuntimeError, safetensors.SafetensorError):
            return None
        return (tensor, calls) if label == _label(name, tensor, calls) else None

    def save_block(self, block: int, latents: Tensor, calls: int) -> None:
        self._write(f"block-{block}", latents, calls, durable=True)

    def block(self, block: int) -> tuple[Tensor, int] | None:
        """Its latents, and how often its sampler called the model."""
        return self._read(f"block-{block}")

    def save_pass(self, window: int, call: int, prediction: Tensor) -> None:
        self._write(f"pass-{window}-{call}", prediction, 0, durable=False)
        self._passes.add((window, call))

    def prediction(self, window: int, call: int) -> Tensor | None:
        found = self._read(f"pass-{window}-{call}") if (window, call) in self._passes else None
        return found and found[0]

    def forget_passes(self, unneeded: Callable[[int], bool]) -> None:
        for window, call in [entry for entry in self._passes if unneeded(entry[0])]:
            self._passes.remove((window, call))
            with contextlib.suppress(OSError):
                (self.folder / f"pass-{window}-{call}.safetensors").unlink()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def trim_others(self, kept_bytes: int = KEPT_BYTES) -> None:
        """Remove other jobs' journals, oldest first, until they are within the limit."""
        with contextlib.suppress(OSError):  # another ComfyUI may be doing the same
            others = [path for path in self.folder.parent.iterdir() if path.is_dir() and path != self.folder]
            for folder in sorted(others, key=lambda path: -path.stat().st_mtime):
                kept_bytes -= sum(file.stat().st_size for file in folder.iterdir())
                if kept_bytes < 0:
                    shutil.rmtree(folder)
