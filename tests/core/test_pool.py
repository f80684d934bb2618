"""Starting and supervising workers."""

import contextlib
import time

import pytest

from sparsp_core.pool import pool as pool_module
from sparsp_core.pool import startup
from sparsp_core.pool.devices import Device
from tests.core.faulty_services import Think

pytestmark = pytest.mark.usefixtures("without_comfyui")


def test_a_disturbed_probe_is_repeated_at_once_and_after_an_uneven_run():
    started = startup.start([Device()] * 2, "shared", "tests.core.faulty_services:Disturbed", {}, lambda: None)
    with contextlib.closing(started.pool):
        seen = []
        for busy in ([60, 58], [0.5, 0.1], [8.4, 6.9], [8.4, 6.9]):  # a fourth probe would find the script empty
            started.speeds.review(busy)
            seen.append([card.matmul_flops for card in started.cards()])
    assert seen == [[100, 70], [100, 70], [100, 100], [100, 100]]


def test_a_slow_step_is_left_alone_and_one_that_ignores_a_cancel_is_killed(monkeypatch):
    monkeypatch.setattr(pool_module, "SILENT_SECONDS", 3)
    with contextlib.closing(pool_module.Pool([Device()], "tests.core.faulty_services:Slow", {})) as pool:
        assert pool.call([0], Think()) == ["done"]
        pool.submit([0], Think())
        time.sleep(1)
        pool.abort()
        assert pool.closed


def test_a_start_that_hangs_after_its_first_heartbeat_is_tried_again_and_a_slow_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "START_SECONDS", (2, 2.5))
    setup, said = {"mark": str(tmp_path / "mark"), "seconds": 4}, []
    started = startup.start(
        [Device()], "shared", "tests.core.faulty_services:SlowToStart", setup, lambda: None, said.append
    )
    started.pool.close()
    assert said == started.notes
    assert ["on cpu (number 0) made no progress for" in note for note in said] == [True]
