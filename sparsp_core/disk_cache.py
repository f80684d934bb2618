"""Measurements that are kept on disk, so that a later start need not repeat them. Losing one only costs its time."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from sparsp_core import files

VERSION = 1
_folder: Path | None = None


def use_folder(folder: Path | None) -> None:
    """Sets the cache's folder. Until a process is given one, it caches nothing."""
    global _folder
    _folder = folder


def folder() -> Path | None:
    return _folder


def _path(key: str) -> Path | None:
    return _folder and _folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def load(key: str) -> Any:
    """Returns the value stored under a key, or None. A key names all that it depends on: the card, the versions."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if (path := _path(key)) and (entry := json.loads(path.read_bytes()))["version"] == VERSION:
            return entry["value"]
    return None


def store(key: str, value: Any) -> None:
    if path := _path(key):
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path) as partial:
                partial.write_text(json.dumps({"version": VERSION, "key": key, "value": value}), encoding="utf-8")
