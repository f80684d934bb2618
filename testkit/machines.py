"""Another machine for tests and benchmarks: a real `serve` process on this one."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from testkit.comfyui import ROOT


class Served:
    """`entry` is what it printed for the list of machines, with its key file's whole path. `inside` starts it."""

    def __init__(
        self, folder: Path, *options: str, host: str = "127.0.0.1", inside: Sequence[str] = (), **environment: str
    ) -> None:
        self.folder, self.key_file = folder, folder / "sparsp.key"
        given = ["--listen", f"{host}:0", "--key-file", str(self.key_file), "--folder", str(folder), "--devices", "cpu"]
        command = [*inside, sys.executable, "-m", "sparsp_core", "serve", *given, *options]
        path = os.pathsep.join(entry for entry in sys.path if Path(entry) != ROOT)  # which has the tools' packages
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder / "serve.log"
        with self.log.open("wb") as log:
            environment = {**os.environ, "PYTHONPATH": path, **environment}
            self._child = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=log)
        assert self._child.stdout
        with self._child.stdout as output:
            lines = (line.decode() for line in output)
            if not (printed := next((line for line in lines if line.startswith("{")), None)):
                raise RuntimeError(f"serve did not start: {self.log.read_text()}")
            self.printed = printed + next(line for line in lines if "Ctrl+C" in line)
        self.entry: dict[str, str] = next(iter(json.loads(printed).values())) | {"key_file": str(self.key_file)}
        self.port, self.process = int(self.entry["address"].rpartition(":")[2]), psutil.Process(self._child.pid)

    def workers(self) -> list[psutil.Process]:
        return self.process.children()

    def close(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*self.workers(), self.process):
                process.kill()
        self._child.wait()


@contextlib.contextmanager
def listing(path: Path, entries: Mapping[str, Any]) -> Iterator[None]:
    """These machines are listed for this process, and for those that it starts."""
    path.write_text(json.dumps(entries), encoding="utf-8")
    os.environ["SPARSP_MACHINES"] = str(path)
    try:
        yield
    finally:
        del os.environ["SPARSP_MACHINES"]
