"""Run ruff, mypy and pytest. With arguments, run only pytest and pass them on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from scripts import comfyui, tools

PACKAGES = ("ruff==0.17.8", "mypy==2.5.0", "pytest==9.2.0", "hypothesis==6.177.3", "playwright==1.66.1", "gguf==0.19.0")
SOURCE = ("sparsp_core", "nodes", "scripts", "benchmarks")


def _install_browser() -> None:
    """Only on a Debian machine where this is root, as in CI. Elsewhere the browser tests say what they need."""
    if not shutil.which("chromium") and shutil.which("apt-get") and sys.platform == "linux" and os.geteuid() == 0:
        comfyui.run("apt-get", "update", "-qq")
        comfyui.run("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-y", "-qq", "chromium")


def main() -> int:
    host = comfyui.find()
    folder = tools.install(host, PACKAGES)
    _install_browser()
    codes = {}
    if not sys.argv[1:]:
        ruff = shutil.which("ruff", path=folder / "bin") or "ruff"
        for command in (["check"], ["format", "--check"]):
            codes[f"ruff {command[0]}"] = subprocess.run([ruff, *command], cwd=comfyui.ROOT, check=False).returncode
        for platform in ("linux", "win32"):
            options = ["--platform", platform, "--cache-dir", str(comfyui.cache() / f"mypy-{platform}")]
            codes[f"mypy {platform}"] = tools.run(host, folder, "mypy", *options, *SOURCE, "__init__.py")
    codes["pytest"] = tools.run(host, folder, "pytest", *sys.argv[1:])
    if failed := [name for name, code in codes.items() if code]:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
