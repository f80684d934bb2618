"""Ends a finished job's journal once its prompt has given the user a video of it."""

import contextlib
import logging
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import folder_paths

from sparsp_core import files, prompt
from sparsp_core.storage import jobs
from sparsp_core.ui.output import journal_root

_RECENT_PROMPTS = 16
_SET_ASIDE = 4  # journals
_PICTURES = ("images", "gifs", "videos", "video", "sparsp_files")  # the keys under which output nodes list theirs
_lock = threading.Lock()
_seen: list[Any] = []


def aside() -> Path:
    """The folder where delivered journals wait for as long as ComfyUI may have their results in its cache."""
    return Path(folder_paths.get_temp_directory(), "sparsp_delivered")


def _saved(output: Mapping[str, Any] | None) -> list[Path]:
    named = [item for key in _PICTURES for item in (output or {}).get(key) or () if isinstance(item, dict)]
    paths = [
        Path(folder_paths.get_directory_by_type(item["type"]), item.get("subfolder", ""), item["filename"])
        for item in named
        if item.get("type") in ("output", "temp") and "filename" in item
    ]
    return [path for path in paths if path.is_file()]


def _set_aside(job: jobs.StoredJob) -> None:
    for old in [*jobs.listed(aside())[_SET_ASIDE - 1 :], jobs.StoredJob(aside() / job.id)]:
        old.remove()
    with contextlib.suppress(OSError):
        files.make_private(aside())
        shutil.move(job.folder, aside() / job.id)
    job.remove()


def _leads_to(earlier: jobs.StoredJob, later: jobs.StoredJob) -> bool:
    return earlier.is_part_of(later.upstream) and earlier.upstream != later.upstream


def _settle(past: Mapping[str, Any]) -> None:
    _, prompt_id, graph, *_ = past["prompt"]
    cached = {*dict(past["status"]["messages"]).get("execution_cached", {}).get("nodes", ())}
    every, made = jobs.listed(journal_root()), dict[jobs.StoredJob, list[Path]]()
    for job in every:
        if job.whole and (job.record.prompt_id == prompt_id or job.record.node in cached):
            later = [node for node in past["outputs"] if job.is_part_of(prompt.upstream(graph, [node]))]
            made[job] = [path for node in later for path in _saved(past["outputs"][node])]
    for job, paths in made.items():
        if paths and not any(_leads_to(job, other) for other in every if not made.get(other)):
            for path in paths:
                files.flush(path)
            _set_aside(job)


def settle(queue: Any) -> None:
    """Sets aside the journals that prompts have delivered since the last call. Any thread may call this."""
    with _lock:
        history = list(queue.get_history(max_items=_RECENT_PROMPTS).values())
        new, _seen[:] = [past for past in history if not any(past is known for known in _seen)], history
        for past in new:
            if (past.get("status") or {}).get("status_str") == "success":
                try:
                    _settle(past)
                except Exception:  # other packs' nodes may list anything as their outputs
                    logging.exception("SparSP: the journals of a finished prompt are kept.")


def restore_earlier_stages(job: jobs.StoredJob) -> None:
    """Bring back the delivered journals that this job starts from, since a crash would empty ComfyUI's cache."""
    with _lock:
        for earlier in jobs.listed(aside()):
            home = job.folder.with_name(earlier.id)
            if _leads_to(earlier, job) and not home.exists():
                with contextlib.suppress(OSError):
                    shutil.move(earlier.folder, home)
