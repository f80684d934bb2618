"""Run ruff, mypy, import-linter and pytest. With arguments, run only pytest and pass them on.

pytest runs twice: on CPU workers, and then with --cards the tests that need a card, on simulated ones.
With --quick, run ruff and a few tests from each layer, in under three minutes.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from scripts import tools
from testkit import comfyui

PACKAGES = (
    "ruff==0.17.8",
    "mypy==2.5.0",
    "import-linter==2.18",
    "pytest==9.2.0",
    "pytest-xdist==3.9.0",
    "hypothesis==6.177.3",
    "playwright==1.66.1",
    "gguf==0.19.0",
    "cloudpickle==3.1.3",
    "cryptography==51.0.1",
)
SOURCE = ("sparsp_core", "nodes", "scripts", "benchmarks", "testkit")
_QUICK_CORE = "cli cost inputs journal kernels patterns plan precision stream autotune video"
QUICK = (
    *(f"tests/core/test_{name}.py" for name in _QUICK_CORE.split()),
    "tests/host/test_bootstrap.py",
    "tests/host/test_decoding.py",
    "tests/host/test_journal.py::test_one_block_resumes_between_its_steps",
    "tests/host/test_patches.py",
    "tests/host/test_samplers.py::test_two_experts_equal_two_chained_samplers",
    "tests/server/test_headless.py::test_run_saves_blocks_the_report_and_the_video",
)
_TWO_AT_ONCE = ("-n", "2", "--dist", "loadfile")
_ON_CARDS = ("--cards", "-m", "gpu or simulated")
_PROGRAMS = {
    "chromium": "chromium",
    "c++": "g++",
}  # for the browser's tests and the simulated cards, with their packages


def _install_programs() -> None:
    """Only on a Debian machine where this is root, as in CI. Elsewhere the tests say what they need."""
    missing = [package for program, package in _PROGRAMS.items() if not shutil.which(program)]
    if missing and shutil.which("apt-get") and sys.platform == "linux" and os.geteuid() == 0:
        comfyui.run("apt-get", "update", "-qq")
        comfyui.run("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-y", "-qq", *missing)


def main() -> int:
    host = comfyui.find()
    folder = tools.install(host, PACKAGES)
    arguments = [argument for argument in sys.argv[1:] if argument != "--quick"]
    quick, codes = "--quick" in sys.argv, {}
    if not quick:
        _install_programs()
    if not arguments:
        ruff = shutil.which("ruff", path=folder / "bin") or "ruff"
        for command in (["check"], ["format", "--check"]):
            codes[f"ruff {command[0]}"] = subprocess.run([ruff, *command], cwd=comfyui.ROOT, check=False).returncode
    if not arguments and not quick:
        for platform in ("linux", "win32"):
            options = ["--platform", platform, "--cache-dir", str(comfyui.cache() / f"mypy-{platform}")]
            codes[f"mypy {platform}"] = tools.run(host, folder, "mypy", *options, *SOURCE, "__init__.py")
        codes["import-linter"] = tools.run(host, folder, "scripts.lint_imports")
    if quick or arguments:
        codes["pytest"] = tools.run(host, folder, "pytest", *(QUICK if quick else ()), *arguments)
    else:
        codes["pytest"] = tools.run(host, folder, "pytest", *_TWO_AT_ONCE, "-m", "not simulated")
        if sys.platform == "linux":
            codes["pytest --cards"] = tools.run(host, folder, "pytest", *_TWO_AT_ONCE, *_ON_CARDS)
    if failed := [name for name, code in codes.items() if code]:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
