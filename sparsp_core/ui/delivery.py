"""Ends a finished job's journal once its prompt has given the user a video of it."""

import contextlib
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import folder_paths

from sparsp_core import files, prompt
from sparsp_core.host.ui.output import journal_root
from sparsp_core.storage import jobs

_RECENT_PROMPTS = 16
_SET_ASIDE = 4  # journals
_PICTURES = ("images", "gifs", "videos", "video")  # the keys under which output nodes list theirs
_lock = threading.Lock()
_seen: list[Any] = []


def _aside() -> Path:
    """Delivered journals wait here for as long as ComfyUI may have their results in its cache."""
    return Path(folder_paths.get_temp_directory(), "sparsp_delivered")


def _saved(output: Mapping[str, Any] | None) -> list[Path]:
    named = [item for key in _PICTURES for item in (output or {}).get(key) or () if isinstance(item, dict)]
    paths = [
        Path(folder_paths.get_directory_by_type(item["type"]), item.get("subfolder", ""), item["filename"])
        for item in named
        if item.get("type") in ("output", "temp") and "filename" in item
    ]
    return [path for path in paths if path.is_file()]


def _set_aside(job: jobs.Job) -> None:
    for old in [*jobs.listed(_aside())[_SET_ASIDE - 1 :], jobs.Job(_aside() / job.id)]:
        old.remove()
    with contextlib.suppress(OSError):
        files.make_private(_aside())
        shutil.move(job.folder, _aside() / job.id)
    job.remove()


def _settle(past: Mapping[str, Any]) -> None:
    _, prompt_id, graph, *_ = past["prompt"]
    cached = {*dict(past["status"]["messages"]).get("execution_cached", {}).get("nodes", ())}
    every = jobs.listed(journal_root())
    own = [
        j
        for j in every
        if j.record.prompt_id == prompt_id or (j.record.node in cached and j.whole and j.is_part_of(graph))
    ]
    if not all(job.whole for job in own):  # one was stopped, or its VAE gave NaN
        return
    for job in own:
        later = [node for node in past["outputs"] if job.is_part_of(prompt.upstream(graph, [node]))]
        made = [path for node in later for path in _saved(past["outputs"][node])]
        awaited = any(
            job.is_part_of(other.upstream) and job.upstream != other.upstream for other in every if other not in own
        )
        if made and not awaited:
            for path in made:
                files.flush(path)
            _set_aside(job)


def settle(queue: Any) -> None:
    """Look at the prompts that have ended since the last call. Any thread may call this."""
    with _lock:
        history = list(queue.get_history(max_items=_RECENT_PROMPTS).values())
        new, _seen[:] = [past for past in history if not any(past is known for known in _seen)], history
        for past in new:
            if (past.get("status") or {}).get("status_str") == "success":
                with contextlib.suppress(OSError):  # the journals then stay
                    _settle(past)


def restore_earlier_stages(job: jobs.Job) -> None:
    """Bring back the delivered journals that this job starts from, since a crash would empty ComfyUI's cache."""
    with _lock:
        for earlier in jobs.listed(_aside()):
            home = job.folder.with_name(earlier.id)
            if earlier.is_part_of(job.upstream) and earlier.upstream != job.upstream and not home.exists():
                with contextlib.suppress(OSError):
                    shutil.move(earlier.folder, home)
