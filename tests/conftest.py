import os
import sys
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.append(str(Path(__file__).resolve().parent.parent))

import pytest
import torch
from hypothesis import settings

from scripts import comfyui
from tests import forks

forks.install()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")
    if item.get_closest_marker("newer") and not Path(os.environ["COMFYUI_DIR"], "comfy", "ldm", "minimax").is_dir():
        pytest.skip("needs ComfyUI 0.33 or newer")


@pytest.fixture(scope="module")
def without_comfyui():
    """For workers that import a service from `tests`. An earlier test may have put ComfyUI's `tests` on the path."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [entry for entry in sys.path if not Path(entry, "comfy", "cli_args.py").exists()])
        yield


@pytest.fixture(scope="session")
def host():
    if "COMFYUI_DIR" not in os.environ:
        pytest.fail("This test needs ComfyUI. Run it through scripts/test.py, or set COMFYUI_DIR.")
    return comfyui.ComfyUI(Path(os.environ["COMFYUI_DIR"]), Path(sys.executable))


@pytest.fixture(scope="session")
def comfy_base(host, tmp_path_factory):
    """ComfyUI, imported into this process. It gives the folder of its models and outputs."""
    from scripts import in_process

    base = tmp_path_factory.mktemp("comfy")
    in_process.start(base)
    yield base
    from sparsp_core.host.engine import pools

    pools.release()


@pytest.fixture(scope="session")
def server(host, tmp_path_factory):
    from tests.server import kit

    with kit.start(host, tmp_path_factory.mktemp("server"), forked=True) as running:
        yield running
