"""Room on the disks: the check before a run, and the wait when one fills during it."""

import collections
import errno
import os
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from sparsp_core.errors import InputError
from sparsp_core.storage import jobs

Result = TypeVar("Result")

MARGIN_BYTES = 16 << 20
_NAMED_JOBS = 5


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _amount(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _discardable(own: jobs.StoredJob) -> str:
    sizes = {job.id: job.size for job in jobs.listed(own.folder.parent) if job.id != own.id}
    largest = ", ".join(
        f"{name[:8]} ({_amount(sizes[name])})" for name in sorted(sizes, key=lambda n: -sizes[n])[:_NAMED_JOBS]
    )
    return bool(sizes) * (
        f" Or discard unfinished jobs, in the sidebar's Unfinished tab or with the jobs command. {len(sizes)} of them "
        f"take {_amount(sum(sizes.values()))}, and the largest are {largest}."
    )


def check(needs: Iterable[tuple[Path, int]], job: jobs.StoredJob) -> None:
    """Refuses a job unless the bytes that it needs fit in each folder. Folders on one disk share its room."""
    disks: dict[int, list[tuple[Path, int]]] = collections.defaultdict(list)
    for folder, size in needs:
        if size > 0 and os.access(folder := _existing(folder), os.W_OK):
            disks[folder.stat().st_dev].append((folder, size))
    for disk, wanted in disks.items():
        folder, needed = wanted[0][0], MARGIN_BYTES + sum(size for _, size in wanted)
        if (free := shutil.disk_usage(folder).free) < needed:
            advice = _discardable(job) if _existing(job.folder).stat().st_dev == disk else ""
            raise InputError(
                f"This job needs about {_amount(needed)} on the disk of {folder}, which has only {_amount(free)} free. "
                f"Nothing was sampled or removed. Make room there.{advice}"
            )


def when_there_is_room(
    write: Callable[[], Result], folder: Path, check: Callable[[], None], tell: Callable[[str], None]
) -> Result:
    """Repeats a write while the disk is full, or until `check` raises. `tell` gets the reason, and then ""."""
    told = False
    try:
        while True:
            began = time.monotonic()
            try:
                return write()
            except OSError as error:
                if not is_full(error):
                    raise
            if not told:
                tell(f"The disk of {folder} is full. Make room there: the run holds its result, and then finishes.")
            told, pause = True, min(10, max(0.5, 10 * (time.monotonic() - began)))
            for _ in range(round(10 * pause)):
                check()
                time.sleep(0.1)
    finally:
        if told:
            tell("")
