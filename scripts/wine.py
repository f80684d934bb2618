"""Run the pool's and the transports' tests with Windows' Python and PyTorch, under Wine. Arguments go to pytest.

It needs wine and micromamba on an x86-64 Linux. The first run puts about 3 GB into the cache.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from scripts import test
from testkit import comfyui

TESTS = tuple(
    f"tests/core/test_{name}.py" for name in ("pool", "links", "transport", "exchange", "ram", "held_files", "devices")
)
_PYTHON, _TORCH = "3.11", "torch==2.7.1"
# pip chooses dependencies as for the system that it runs on, so torch's and pytest's on Windows are named here.
_PACKAGES = (
    *("filelock", "fsspec", "jinja2", "networkx", "sympy", "typing-extensions", "colorama"),
    *("numpy==1.26.4", "psutil", "av==14.2.0", "aiohttp"),
    "safetensors==0.4.2",  # later ones need a library that Wine 8 lacks
    *(package for package in test.PACKAGES if package.startswith(("pytest==", "hypothesis=="))),
)


def _install() -> Path:
    """The folder of a Python for Windows that has the packages."""
    folder = comfyui.cache() / f"windows-{hashlib.sha256(repr((_PYTHON, _TORCH, _PACKAGES)).encode()).hexdigest()[:12]}"
    if not (folder / "ready").exists():
        shutil.rmtree(folder, ignore_errors=True)
        create = ["micromamba", "create", "--yes", "--quiet", "--platform", "win-64", "--channel", "conda-forge"]
        comfyui.run(*create, "--prefix", folder, f"python={_PYTHON}", "vc14_runtime")
        install = ["install", "--quiet", "--no-compile", "--upgrade", "--target", str(folder / "Lib" / "site-packages")]
        install += ["--platform", "win_amd64", "--python-version", _PYTHON, "--only-binary=:all:"]
        comfyui.pip(*install, *_PACKAGES)
        comfyui.pip(*install, "--no-deps", _TORCH)
        (folder / "ready").touch()
    return folder


def main() -> int:
    if missing := [program for program in ("wine", "micromamba") if not shutil.which(program)]:
        sys.exit(f"Install {' and '.join(missing)} first.")
    folder = _install()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    environment |= {
        "WINEPREFIX": str(comfyui.cache() / "wine"),
        "WINEDEBUG": "-all",
        "WINEPATH": f"Z:{folder / 'Library' / 'bin'}",  # conda keeps Python's libraries there
        "KMP_AFFINITY": "disabled",  # Intel's OpenMP would ask for the processors' layout in a way that Wine lacks
    }
    arguments = sys.argv[1:]
    tests = () if any(argument.startswith("tests") for argument in arguments) else TESTS
    command = ["wine", str(folder / "python.exe"), "-u", "-m", "pytest", *tests, *arguments]
    # Wine gives Python valid standard handles only if they are pipes.
    with subprocess.Popen(
        command,
        cwd=comfyui.ROOT,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as child:
        assert child.stdout
        while output := os.read(child.stdout.fileno(), 4096):
            os.write(sys.stdout.fileno(), output)
    return child.returncode


if __name__ == "__main__":
    sys.exit(main())
