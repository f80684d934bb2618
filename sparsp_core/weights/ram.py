"""How much of the machine's RAM a pool may still take."""

import contextlib
import ctypes
import os
import re
import shutil
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

_CONTAINER = Path("/sys/fs/cgroup")
_MEMORY_STATUS = struct.Struct("<2I7Q")  # MEMORYSTATUSEX
_PAGE_FILES = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"


def _container_room() -> int | None:
    """Returns a container's limit, less what it holds besides cached files. psutil sees only the machine around it."""
    with contextlib.suppress(OSError, ValueError, KeyError):  # there is no container, or its limit is "max"
        limit, used = (int((_CONTAINER / f"memory.{name}").read_text()) for name in ("max", "current"))
        counts = dict(line.split() for line in (_CONTAINER / "memory.stat").read_text().splitlines())
        return limit - used + int(counts["active_file"]) + int(counts["inactive_file"])
    return None


def _commit() -> tuple[int, int, list[str]] | None:
    """Returns Windows' commit limit, what is free of it, and the page files' settings. None on other systems."""
    found = None
    if sys.platform == "win32":
        import winreg

        status = ctypes.create_string_buffer(struct.pack("<I", _MEMORY_STATUS.size), _MEMORY_STATUS.size)
        if ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            settings = []
            with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _PAGE_FILES) as key:
                settings = winreg.QueryValueEx(key, "PagingFiles")[0]
            limit, free = _MEMORY_STATUS.unpack(status.raw)[4:6]
            found = limit, free, [settings] if isinstance(settings, str) else settings  # Wine has no list
    return found


def _page_file_growth(settings: Sequence[str], ram: int, present: int) -> int:
    """Returns the bytes by which page files of `present` bytes together can still grow.

    A setting is a path, with its first and its largest size in MiB unless Windows manages it. Then it grows to three
    times the RAM, but to no more than an eighth of its disk. The drive `?` stands for the system's.
    """
    largest = on_disk = 0
    for setting in settings:
        if found := re.fullmatch(r"(.:).*?(?: +[0-9]+ +([0-9]+))?", setting.strip()):
            with contextlib.suppress(OSError):  # the drive is gone
                disk = shutil.disk_usage(found[1].replace("?:", os.environ.get("SYSTEMDRIVE", "C:")) + "\\")
                largest += int(found[2] or 0) << 20 or min(max(3 * ram, 4 << 30), disk.total // 8)
                on_disk += disk.free
    return max(0, min(largest - present, on_disk))


def free_bytes() -> tuple[int, int]:
    """Returns the bytes that are available in RAM, and those with the swap or page file too.

    Windows charges memory when it is reserved, also a card's, so it may refuse more while RAM is still free.
    """
    memory = psutil.virtual_memory()
    if commit := _commit():
        limit, free, settings = commit
        both = free + _page_file_growth(settings, memory.total, max(0, limit - memory.total))
    else:
        both = memory.available + psutil.swap_memory().free
    if (room := _container_room()) is not None:
        both = min(both, room)
    return min(memory.available, both), both
