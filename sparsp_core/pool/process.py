"""Workers' processes, seen from the one that started them."""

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

from sparsp_core import remembered
from sparsp_core.pool import devices
from sparsp_core.transport import wiring

_START_SECONDS = 300


class Watch:
    """Finds a worker with no heartbeat. Only time that it saw pass counts, so a machine that slept loses nothing."""

    def __init__(self, heard: Mapping[int, int]) -> None:
        self._heard, self._watched = heard, time.monotonic()
        self._seen, self._silent = dict.fromkeys(heard, 0), dict.fromkeys(heard, 0.0)

    def frozen(self, patience: float) -> tuple[int, float] | None:
        """A worker, and how long it has been silent."""
        now = time.monotonic()
        passed, self._watched = min(now - self._watched, 1.0), now
        for worker, heard in self._heard.items():
            self._silent[worker] = self._silent[worker] + passed if heard == self._seen[worker] else 0.0
            self._seen[worker] = heard
            if self._silent[worker] > (patience if heard else _START_SECONDS):
                return worker, self._silent[worker]
        return None


class Process:
    def __init__(self, device: devices.Device, ends: wiring.Wiring, orders: dict[str, Any]) -> None:
        self.label = f"The worker on {device.name} (number {ends.me})"
        self._tail: collections.deque[str] = collections.deque(maxlen=12)
        orders = orders | {
            "wiring": wiring.export(ends),
            "device": "cpu" if device.index is None else "cuda:0",
            "remembered": remembered.folder() and str(remembered.folder()),
            "path": [entry for entry in sys.path if entry],
        }
        command = [*devices.python(), "-u", "-X", "utf8", str(Path(__file__).parent.parent / "worker" / "main.py")]
        self._child = wiring.spawn(command, ends, device.environment())
        self.pid = self._child.pid
        self._reader = threading.Thread(target=self._read, name="sparsp-log", daemon=True)
        self._reader.start()
        assert self._child.stdin
        with contextlib.suppress(OSError), self._child.stdin as stdin:  # a death at once shows in the pipes too
            stdin.write(json.dumps(orders).encode())

    def _read(self) -> None:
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
        """Wait for its end, and give its exit code and last output."""
        code = self._child.wait()
        self._reader.join(1)
        return f"Exit code {code}." + "".join(f"\n  {line}" for line in list(self._tail))
