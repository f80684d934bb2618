"""The versions that two machines compare before they work together."""

import functools
import hashlib
import re
import sys
from collections.abc import Mapping
from pathlib import Path

_DECISIVE = ("SparSP", "ComfyUI")  # their code is the computation; the others change only its rounding


def _code_digest(folder: Path) -> str:
    """Hashes a folder's code, since a version's number spans many commits. Git's line endings do not count."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.py"), key=Path.as_posix):
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:8]


@functools.cache
def here(comfyui: str | None) -> dict[str, str]:
    """Returns this machine's versions. `comfyui` is ComfyUI's folder, or None for workers that need none."""
    import torch

    found = {"SparSP": _code_digest(Path(__file__).parents[1]), "ComfyUI": "none"}
    if comfyui:
        number = re.findall(r'__version__ = "(.*)"', Path(comfyui, "comfyui_version.py").read_text(encoding="utf-8"))
        found["ComfyUI"] = f"{number[0]} ({_code_digest(Path(comfyui, 'comfy'))})"
    python = ".".join(map(str, sys.version_info[:2]))
    return found | {"torch": str(torch.__version__), "Python": python, "system": sys.platform}


def differences(ours: Mapping[str, str], theirs: Mapping[str, str], *, decisive: bool) -> str:
    names = [name for name in ours if ours[name] != theirs.get(name) and (name in _DECISIVE) == decisive]
    return ", and ".join(f"{name} {theirs.get(name)} where this one has {ours[name]}" for name in names)
