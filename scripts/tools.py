"""Runs development tools with ComfyUI's Python. They are kept in the cache, so its own packages never change."""

import hashlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from testkit import comfyui

_START = (
    "import runpy, sys; sys.path += [sys.argv.pop(1), sys.argv.pop(1)]; runpy.run_module(sys.argv.pop(1), "
    "run_name='__main__', alter_sys=True)"
)


def install(host: comfyui.ComfyUI, packages: Sequence[str]) -> Path:
    folder = comfyui.cache() / f"tools-{hashlib.sha256(repr((host.python, packages)).encode()).hexdigest()[:12]}"
    if not (folder / "ready").exists():
        comfyui.pip(
            "--python",
            host.python,
            "install",
            "--quiet",
            "--no-warn-conflicts",
            "--upgrade",
            "--target",
            folder,
            *packages,
        )
        (folder / "ready").touch()
    return folder


def run(host: comfyui.ComfyUI, tools: Path, module: str, *arguments: str) -> int:
    environment = {**os.environ, "COMFYUI_DIR": str(host.folder), "COMFYUI_PYTHON": str(host.python)}
    command = [str(host.python), "-c", _START, str(tools), str(comfyui.ROOT), module, *arguments]
    return subprocess.run(command, cwd=comfyui.ROOT, env=environment, check=False).returncode
