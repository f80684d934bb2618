"""A ComfyUI server on loopback, with this pack and with its files in a folder of its own."""

import contextlib
import functools
import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from testkit.comfyui import ROOT, ComfyUI

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_START_SECONDS = 300


def link(path: Path, folder: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        path.unlink()
    if sys.platform == "win32":  # a symbolic link would need an administrator
        import _winapi

        _winapi.CreateJunction(str(folder), str(path))
    else:
        path.symlink_to(folder, target_is_directory=True)


class Server:
    def __init__(
        self,
        comfyui: ComfyUI,
        base: Path,
        *,
        pack: Path | None = ROOT,
        flags: Sequence[str] = ("--cpu", "--disable-api-nodes"),
        python_flags: Sequence[str] = (),
        environment: Mapping[str, str] = {},
    ) -> None:
        self.base, self.log = base, base / "server.log"
        for name in ("custom_nodes", "input", "output", "user"):
            (base / name).mkdir(parents=True, exist_ok=True)
        if pack:
            link(base / "custom_nodes" / "comfyui-sparsp", pack)
        # The scripts keep it with their tools, which ComfyUI's Python does not see.
        if (found := importlib.util.find_spec("cloudpickle")) and found.origin:
            link(base / "packages" / "cloudpickle", Path(found.origin).parent)
            paths = [environment.get("PYTHONPATH", os.environ.get("PYTHONPATH")), str(base / "packages")]
            environment = {**environment, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.address = f"http://127.0.0.1:{port}"
        start = "import runpy, sys; sys.path.insert(0, '.'); runpy.run_path(sys.argv.pop(1), run_name='__main__')"
        command = [str(comfyui.python), *python_flags, "-c", start, str(comfyui.folder / "main.py"), *flags]
        command += ["--listen", "127.0.0.1", "--port", str(port), "--base-directory", str(base)]
        command += ["--database-url", "sqlite:///:memory:", "--use-pytorch-cross-attention", "--disable-auto-launch"]
        self._launch = functools.partial(
            subprocess.Popen, command, cwd=comfyui.folder, env={**os.environ, **environment}, stderr=subprocess.STDOUT
        )
        with self.log.open("wb") as log:
            self.process = self._launch(stdout=log)

    def restart(self) -> None:
        """Kill it, if it runs, and start it again at the same address."""
        self.__exit__()
        with self.log.open("ab") as log:
            self.process = self._launch(stdout=log)
        self.__enter__()

    def __enter__(self) -> "Server":
        deadline = time.monotonic() + _START_SECONDS
        try:
            while self.process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError):
                    self.request("/queue")
                    return self
                time.sleep(0.2)
            raise RuntimeError(f"ComfyUI did not start:\n{self.log.read_text(errors='replace')[-3000:]}")
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def free(self, is_free: Callable[[], object], seconds: float = 60) -> None:
        """ComfyUI sleeps through a request that comes while it collects garbage, so ask until it has heard."""
        deadline = time.monotonic() + seconds
        while not is_free():
            if time.monotonic() > deadline:
                raise TimeoutError("ComfyUI did not unload its models.")
            self.request("/free", {"unload_models": True})
            time.sleep(0.1)

    def request(self, route: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.address + route, data, {"Content-Type": "application/json"})
        with _DIRECT.open(request, timeout=60) as response:
            content = response.read()
            return json.loads(content) if response.headers.get_content_type() == "application/json" else content
