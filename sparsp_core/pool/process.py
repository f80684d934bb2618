"""Starts and watches the workers' processes, and relays their logs."""

import collections
import contextlib
import json
import logging
import re
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from sparsp_core import disk_cache
from sparsp_core.pool import devices
from sparsp_core.transport import wiring

# How long a start may stand still, in each of its tries. A disk or a virus scanner can hold up one read for long.
START_SECONDS = (20, 80, 320)
_WATCH_SECONDS = 0.25


class Watchdog:
    """Finds a worker with no heartbeat, or whose start stands still.

    Only time that it saw pass counts, so a machine that slept loses nothing.
    """

    def __init__(self, heard: Mapping[int, int], processes: Mapping[int, "Process"], start_seconds: float) -> None:
        self._heard, self._processes, self._start_seconds = heard, processes, start_seconds
        self._watched = time.monotonic()
        self._seen, self._silent = dict[int, object](), dict.fromkeys(heard, 0.0)

    def frozen(self, patience: float) -> tuple[int, str] | None:
        """Returns a worker that seems frozen, with the symptom, or None."""
        if (passed := time.monotonic() - self._watched) < _WATCH_SECONDS:
            return None
        self._watched += passed
        for worker, process in self._processes.items():
            sign = self._heard[worker] if process.ready else process.progress()
            silent = self._silent[worker] = (
                self._silent[worker] + min(passed, 1) if sign == self._seen.get(worker) else 0
            )
            self._seen[worker] = sign
            if process.ready and silent > patience:
                return worker, f"froze: it gave no heartbeat for {silent:.0f} s"
            if not process.ready and silent > self._start_seconds:
                return worker, f"made no progress for {silent:.0f} s as it started"
        return None


class Process:
    def __init__(self, device: devices.Device, ends: wiring.Wiring, config: dict[str, Any]) -> None:
        self.label = f"The worker on {device.name} (number {ends.me})"
        self.ready = False  # it has answered a request
        self._most_memory = 0
        self._tail: collections.deque[str] = collections.deque(maxlen=12)
        config = config | {
            "wiring": wiring.export(ends),
            "device": "cpu" if device.index is None else "cuda:0",
            "disk_cache": disk_cache.folder() and str(disk_cache.folder()),
            "path": [entry for entry in sys.path if entry],
        }
        command = [*devices.python(), "-u", "-X", "utf8", str(Path(__file__).parent.parent / "worker" / "main.py")]
        self._child = wiring.spawn(command, ends, device.environment())
        self.pid = self._child.pid
        self._reader = threading.Thread(target=self._read, args=(config,), name="sparsp-log", daemon=True)
        self._reader.start()

    def progress(self) -> tuple[int, int]:
        """Returns the bytes that the process has read and its peak RAM. A start raises them, and a hang does not."""
        read = memory = 0
        with contextlib.suppress(psutil.Error):
            own = psutil.Process(self.pid)
            for process in own, *own.children(recursive=True):  # on Windows, a virtual environment's Python is a child
                memory += process.memory_info().rss
                if counters := getattr(process, "io_counters", None):  # macOS has none
                    read += counters().read_bytes + getattr(counters(), "read_chars", 0)
        self._most_memory = max(self._most_memory, memory >> 20)
        return read, self._most_memory

    def _read(self, config: dict[str, Any]) -> None:
        """Sends the worker its config and logs its output, on a thread, as a hung worker may never empty the pipe."""
        assert self._child.stdin
        with contextlib.suppress(OSError), self._child.stdin as stdin:  # a death at once shows in the pipes too
            stdin.write(json.dumps(config).encode())
        assert self._child.stdout
        level = logging.DEBUG  # a line without one continues the last, as a traceback does
        with self._child.stdout as output:
            for raw in output:
                line = raw.decode(errors="replace").rstrip()
                if record := re.fullmatch(r"\[(INFO|WARNING|ERROR|CRITICAL)\] (.*)", line):
                    level, line = getattr(logging, record[1]), record[2]
                    if level == logging.INFO and not line.startswith("Sparse attention"):
                        level = logging.DEBUG  # every worker would repeat what ComfyUI says as it starts
                self._tail.append(line)
                logging.log(level, "SparSP worker %d: %s", self.pid, line)

    def kill(self) -> None:
        self._child.kill()

    def ending(self) -> str:
        """Waits for the process to end, and returns its exit code and last output as text."""
        code = self._child.wait()
        self._reader.join(1)
        return f"Exit code {code}." + "".join(f"\n  {line}" for line in list(self._tail))
