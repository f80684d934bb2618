"""`doctor --full` on unequal simulated cards, from a pack that has only what the registry's archive has."""

import getpass
import re
import shutil
import socket
import subprocess
import sys

import pytest

from testkit.comfyui import ROOT

pytestmark = pytest.mark.simulated

# The sizes for real cards would take a CPU hours. One check fails, with words that must not reach the file.
START = """
import getpass, runpy, socket, sys
from sparsp_core import bootstrap

def import_comfy(*given, original=bootstrap.import_comfy):
    original(*given)
    from sparsp_core.diagnostics import doctor_full

    def fail():
        raise OSError(f"{getpass.getuser()} on {socket.gethostname()} cannot read {doctor_full.__file__}")

    doctor_full.ON_CARDS, doctor_full.nvml.driver_version = doctor_full.ON_CPUS, fail

bootstrap.import_comfy = import_comfy
runpy.run_path("sparsp_core/__main__.py", run_name="__main__")
"""


def test_every_part_runs_and_the_file_names_nobody(host, machine_with, tmp_path):
    machine_with("4090", "3060")
    ignored = [line.strip("/") for line in (ROOT / ".comfyignore").read_text().splitlines() if line.startswith("/")]
    shutil.copytree(ROOT, pack := tmp_path / "Mes vidéos", ignore=shutil.ignore_patterns(".*", *ignored))
    done = subprocess.run([sys.executable, "-c", START, "doctor", "--full"], cwd=pack, capture_output=True, text=True)
    text = (pack / "sparsp-doctor.txt").read_text(encoding="utf-8")
    assert re.findall("FAILED: (.*)", text) == ["<name> on <name> cannot read <path>"], text + done.stderr
    assert (done.returncode, text.splitlines()[-1].startswith("1 check(s) FAILED")) == (1, True)
    for part in (
        'Module "sparsp_core.diagnostics.doctor_full"',
        "with the distributed transport",
        "sparge, ulysses, exact: relative error",
        "memory cap holds",
        "kernels on NVIDIA GeForce RTX 3060",
        "cuda:0 portable, torch.bfloat16, width 128 is right",
        "radial, as chosen",
        "link at 1 MB",
        "s against stock's",
    ):
        assert part in text
    private = [getpass.getuser(), socket.gethostname(), "vidéos", tmp_path, host.folder, sys.prefix]
    assert not [word for word in private if re.search(rf"(?<!\w){re.escape(str(word))}(?!\w)", text)]
