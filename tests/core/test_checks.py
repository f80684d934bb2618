"""The checks of `doctor --full` can fail."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from sparsp_core.diagnostics import checks, service
from sparsp_core.pool.devices import Device
from sparsp_core.pool.pool import Pool
from sparsp_core.pool.requests import answer

pytestmark = pytest.mark.usefixtures("without_comfyui")


class Damaging(service.CheckService):
    def __init__(self, link):
        super().__init__(link)
        send = link.send
        link.send = lambda workers, tag, parts: send(workers, tag, [2 * x if tag == "kv" else x for x in parts])


def test_right_exchanges_pass_for_every_pattern():
    with contextlib.closing(Pool([Device()] * 2, service.SERVICE, {})) as pool:
        assert len(list(checks.exchanges(pool, 1))) == 10


def test_a_link_that_damages_keys_fails_the_exchanges():
    pool = Pool([Device()] * 2, "tests.core.test_checks:Damaging", {})
    with contextlib.closing(pool), pytest.raises(RuntimeError, match="dense, routed, exact: relative error"):
        list(checks.exchanges(pool, 1))


def test_a_wrong_kernel_fails_the_kernels(monkeypatch):
    worker, right = service.CheckService(SimpleNamespace(device=torch.device("cpu"))), service.gathered
    pool = SimpleNamespace(devices=[Device()], call=lambda _, request: [answer(worker, request)])
    assert all(line.endswith("is right") for line in checks.kernels(pool, [0]))
    monkeypatch.setattr(service, "gathered", lambda q, *rest: right(2 * q, *rest))
    with pytest.raises(RuntimeError, match=r"portable, torch\.float32, width 64 gives wrong results"):
        list(checks.kernels(pool, [0]))
