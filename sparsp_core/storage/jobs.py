"""The jobs on disk. Each is a journal's folder, with the prompt that began it and its video so far.

docs/contributing/formats.md gives the format.
"""

import contextlib
import dataclasses
import functools
import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparsp_core import files, prompt

VERSION = 1
_SHOTS, _SHOT_BYTES = 500, 4 << 30
_ID = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True, kw_only=True)
class Record:
    """The content of job.json. Of a prompt's `extra_data` it has only `extra_pnginfo`, so no key or token."""

    prompt_id: str = ""
    prompt: dict[str, Any] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    extra_pnginfo: Any = None
    workflow: str | None = None
    node: str | None = None
    filename_prefix: str | None = None
    seed: int | None = None
    blocks: int | None = None
    given_blocks: int = 0
    fps: float = 0
    shots: list[str] = field(default_factory=list)  # a film's: the ids of its shots' journals


class StoredJob:
    def __init__(self, folder: Path) -> None:
        self.folder, self.id = folder, folder.name
        self._mark = folder / "undecoded"

    @functools.cached_property
    def record(self) -> Record:
        """The job's record. It is empty if the file is damaged or missing, as in a journal of an earlier release."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            stored = dict(json.loads((self.folder / "job.json").read_bytes()))
            if stored.pop("version") == VERSION:
                return Record(**stored)
        return Record()

    def begin(self, record: Record) -> None:
        """Writes the job's record. A failure is left to the journal, which is in the same folder and reports it."""
        self.record = record
        with contextlib.suppress(OSError):
            self._mark.unlink(missing_ok=True)
            files.make_private(self.folder.parent, self.folder)
            content = json.dumps({"version": VERSION, **dataclasses.asdict(record)})
            with files.replacing(self.folder / "job.json", durable=True, private=True) as partial:
                partial.write_text(content, encoding="utf-8")

    @property
    def whole(self) -> bool:
        """Whether the job's latest run ended well. Such a job stays only until its prompt has made a video of it."""
        return self._mark.exists()

    def mark_whole(self) -> None:
        with contextlib.suppress(OSError):
            self._mark.touch(0o600)

    @functools.cached_property
    def upstream(self) -> prompt.Graph:
        """The job's sampler node and all that leads to it. An expanded node's id is its parent's, a dot and more."""
        graph, node = self.record.prompt, self.record.node or ""
        return prompt.upstream(graph, [node if node in graph else node.partition(".")[0]])

    def is_part_of(self, graph: prompt.Graph) -> bool:
        return bool(self.upstream) and self.upstream == prompt.upstream(graph, self.upstream)

    def segments(self) -> dict[str, list[Path]]:
        """Returns the latest run's segments by batch item, unless that run saved them as a video."""
        found: dict[str, list[Path]] = {}
        for path in sorted(self.folder.glob("segment-*.mp4")):
            found.setdefault(path.name.split("-")[1], []).append(path)
        return found

    def keep_segment(self, batch: int, index: int, path: Path) -> None:
        if not batch and not index:
            self.forget_segments()
        kept = self.folder / f"segment-{batch:02}-{index:05}.mp4"
        with contextlib.suppress(OSError):
            if not index or kept.with_name(f"segment-{batch:02}-{index - 1:05}.mp4").exists():
                with files.replacing(kept, durable=True, private=True) as partial:
                    shutil.copyfile(path, partial)

    def forget_segments(self) -> None:
        with contextlib.suppress(OSError):
            for path in list(self.folder.glob("segment-*.mp4")):
                path.unlink()

    @property
    def shots(self) -> list["StoredJob"]:
        return [StoredJob(shots_root(self.folder.parent) / name) for name in filter(_ID.fullmatch, self.record.shots)]

    @property
    def size(self) -> int:
        """The bytes that discarding the job would free."""
        total = sum(shot.size for shot in self.shots if not shot.whole)
        for path in self.folder.glob("*"):
            with contextlib.suppress(OSError):  # a running job removes files
                total += path.stat().st_size
        return total

    @property
    def saved_blocks(self) -> int:
        return len(list(self.folder.glob("block-*.safetensors"))) + sum(s.saved_blocks for s in self.shots)

    def to_json(self) -> dict[str, Any]:
        record = self.record
        named = {key: getattr(record, key) for key in ("workflow", "node", "filename_prefix", "seed", "blocks")}
        counts = {"finished_blocks": record.given_blocks + self.saved_blocks, "bytes": self.size}
        return {"id": self.id, **named, **counts, "modified": _modified(self.folder), "has_prompt": bool(record.prompt)}

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def shots_root(root: Path) -> Path:
    """The folder of films' shots, for the jobs under `root`. Their journals outlast a film, for its next edit."""
    return root.with_name("shots")


def forget_shots(root: Path, most_bytes: int = _SHOT_BYTES) -> None:
    """Removes the shots that no job under `root` needs, except the most recently used finished ones."""
    needed = {name for job in listed(root) for name in job.record.shots}
    for shot in listed(shots_root(root)):
        if shot.id not in needed:
            most_bytes -= max(shot.size, _SHOT_BYTES // _SHOTS) * shot.whole
            if most_bytes < 0 or not shot.whole:
                shot.remove()


def _modified(folder: Path) -> float:
    try:
        return folder.stat().st_mtime
    except FileNotFoundError:
        return 0


def listed(root: Path) -> list[StoredJob]:
    """Returns the jobs stored under `root`, newest first."""
    folders = [path for path in root.glob("*") if _ID.fullmatch(path.name) and path.is_dir()]
    return [StoredJob(folder) for folder in sorted(folders, key=_modified, reverse=True)]
