import math

import pytest
import torch

from sparsp_core.engine import fallback
from sparsp_core.video import mp4
from tests.host import kit
from tests.host.fallbacks import unforeseen  # noqa: F401
from tests.host.faults import journals  # noqa: F401


@pytest.fixture(autouse=True)
def _in_comfy(comfy_base, pytestconfig, monkeypatch, request):
    from sparsp_core.engine.decoding import whole

    if "timed_decodes" not in request.fixturenames:  # these tests' VAEs are too small to gain from being divided
        monkeypatch.setattr(whole, "_gains", lambda *_: True)
    if pytestconfig.getoption("cards"):  # a simulated card's timing would turn every pattern dense
        monkeypatch.setattr(fallback, "CLEAR_LOSS", math.inf)


@pytest.fixture(scope="session")
def wan(comfy_base):
    return kit.load_wan("wan")


@pytest.fixture(scope="session")
def small(comfy_base):
    """For tests of the queue, where the model's size does not matter."""
    return kit.load_wan("small", heads=1, layers=2)


@pytest.fixture(scope="session")
def small_i2v(comfy_base):
    return kit.load_wan("small_i2v", heads=1, layers=2, in_dim=36)


@pytest.fixture(scope="session")
def vae(comfy_base):
    return kit.node("VAELoader", vae_name="sparsp_toy_vae.safetensors")


@pytest.fixture
def encoded(monkeypatch):
    """The frames that reach the encoder, by batch item."""
    found, write = {}, mp4.write_segment

    def record(path, frames, *rest):
        found.setdefault(int(path.name.split("_")[0]), []).append(torch.from_numpy(frames.copy()))
        write(path, frames, *rest)

    monkeypatch.setattr(mp4, "write_segment", record)
    return found
