import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.append(str(Path(__file__).resolve().parent.parent))

import pytest
import torch
from hypothesis import settings

from sparsp_core.pool import devices
from testkit import comfyui
from tests import forks
from tests.simulated_card import machine

forks.install()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


USUAL_CARDS = ("4090", "4090")


def pytest_addoption(parser):
    parser.addoption("--cards", action="store_true", help="run ComfyUI and its workers on simulated cards")


def pytest_configure(config):
    if config.getoption("cards") and not config.getoption("numprocesses"):  # each of xdist's workers has its own
        folder = Path(tempfile.mkdtemp(prefix="sparsp-cards-"))
        config.add_cleanup(lambda: shutil.rmtree(folder))
        os.environ |= machine.Machine(folder).fit(*USUAL_CARDS).environment()
        from tests.simulated_card import runtime

        runtime.install()


@pytest.fixture(autouse=True)
def _no_fault_on_a_card(request):
    yield
    if request.config.getoption("cards") and (faults := machine.current().take_faults()):
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.fixture
def machine_with():
    """Call it with the models of the simulated cards for this test. ComfyUI has the first."""

    def fit(*models):
        if [card.model.decode() for card in machine.current().cards] != list(models):
            devices.list_cards.cache_clear()
            if pools := sys.modules.get("sparsp_core.engine.pools"):
                pools.close_idle()
        return machine.current().fit(*models)

    yield fit
    fit(*USUAL_CARDS)


def pytest_runtest_setup(item):
    simulated = item.config.getoption("cards")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a real card, or --cards")
    if item.get_closest_marker("real_card") and simulated:
        pytest.skip("needs what a simulated card lacks")
    if item.get_closest_marker("simulated") and not simulated:
        pytest.skip("needs --cards")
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
def comfy_base(host, tmp_path_factory, pytestconfig):
    """ComfyUI, imported into this process. It gives the folder of its models and outputs.

    On cards it keeps to fp32, in which a wrong result stands out from rounding.
    """
    from testkit import in_process

    base = tmp_path_factory.mktemp("comfy")
    on_cards = pytestconfig.getoption("cards")
    in_process.start(base, cpu=not on_cards, fp32_unet=on_cards, fp32_vae=on_cards)
    yield base
    from sparsp_core.engine import pools

    pools.release()


@pytest.fixture(scope="session")
def server(host, tmp_path_factory):
    from tests.server import kit

    with kit.start(host, tmp_path_factory.mktemp("server"), forked=True) as running:
        yield running
