"""Writing and deleting files safely. Another program may hold them, as virus scanners on Windows hold new ones."""

import contextlib
import errno
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_RENAME_SECONDS = 2.0
_DELETE_SECONDS = 300.0


def _retried(action: Callable[[], object], seconds: float) -> bool:
    """Retries an action that raises PermissionError, and returns whether it succeeded within this time."""
    deadline, pause = time.monotonic() + seconds, 0.01
    while True:
        with contextlib.suppress(PermissionError):
            action()
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause := min(2 * pause, seconds / 10))


def discard(path: Path) -> None:
    """Deletes a file whose name is never used again. A held one is deleted in the background, once it is free."""

    def delete() -> None:
        path.unlink(missing_ok=True)

    if not _retried(delete, 0):
        threading.Thread(target=_retried, args=(delete, _DELETE_SECONDS), name="sparsp-delete", daemon=True).start()


def make_private(*folders: Path) -> None:
    """Makes these folders, or closes existing ones to other users."""
    for folder in folders:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # some file systems have no owners
            folder.chmod(0o700)


def flush(path: Path) -> None:
    """Waits until a file or a folder is on the disk, where the system can do that. A failed write is raised."""
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False, private: bool = False) -> Iterator[Path]:
    """Yields a temporary file to write, which becomes `path` if the `with` block ends without an error.

    One that stays held is copied, since a scanner lets others read. PermissionError means that this failed too.
    """
    partial = path.with_name(f"{secrets.token_hex(6)}.partial")
    try:
        if private:
            partial.touch(0o600)
        yield partial
        if durable:
            flush(partial)
        if not _retried(lambda: partial.replace(path), _RENAME_SECONDS):
            shutil.copyfile(partial, path)
            flush(path)
        if durable:
            flush(path.parent)
    finally:
        discard(partial)
