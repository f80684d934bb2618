"""Videos made with another machine, against stock ComfyUI and a local pool."""

import contextlib
import os
import socket
import time

import psutil
import pytest
import torch

from sparsp_core.errors import MachineError
from sparsp_core.remote import machines
from sparsp_core.video import mp4
from testkit import random_models
from testkit.machines import Served
from tests.host.faults import before, cancelled
from tests.host.kit import blocks, context_windows, empty, error, job, load, node, ours, pooled, stock, with_lora

pytestmark = pytest.mark.usefixtures("listed", "journals")


def on(devices="cpu,attic:0", **settings):
    return node("SparSPPool", devices=devices, **settings)


def long_job(model, **changes):
    """Its inputs, and stock's result."""
    inputs = job(model, empty(22), **changes)
    expected = stock(inputs, model=context_windows(model, 6, 2))
    return inputs | {"blocks": blocks(noise_mode="independent", lead_in=False)}, expected


def names(report):
    return [worker["device"] for worker in report["workers"]]


def until(condition):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_stages_lanes_and_ranks_over_gloo_equal_stock_and_weights_arrive_once(attic):
    from sparsp_core.engine import pools

    weights = random_models.wan(heads=2, layers=4)
    model = with_lora(load("for_attic", weights), weights, seed=1)
    inputs, expected = long_job(model)
    got = ours(inputs, pool=on(stages=2, trace=True))
    assert error(got.samples, expected) < 1e-4
    assert (names(got.report), got.report["layout"]["transport"]) == (["cpu", "attic:0"], "distributed")
    assert 0 < got.report["machines"]["attic"]["weight_bytes"] < 1.01 * got.report["traffic"]["weight_bytes"]
    assert attic.key_file.read_text().splitlines()[1] not in str(got.report)
    bound = {
        c.laddr.ip for worker in attic.workers() for c in worker.net_connections() if c.status == psutil.CONN_LISTEN
    }
    assert bound == {"127.0.0.1"}
    clip = job(model, empty(5))
    for settings in {}, {"stages": 1, "exchange": "routed"}, {"stages": 1, "exchange": "ulysses"}:
        assert error(pooled(clip, pool=on(**settings)), stock(clip)) < 1e-4
    pools.release()
    until(lambda: not attic.workers())
    again = ours(clip, pool=on())
    assert (again.report["layout"]["lanes"], again.report["machines"]["attic"]["weight_bytes"]) == (2, 0)
    assert error(again.samples, stock(clip)) < 1e-4


def test_patches_travel_but_only_to_the_same_python(small, monkeypatch):
    from sparsp_core.engine import pools

    def sharper(attend, q, *rest, **options):
        return attend(2 * q, *rest, **options)

    model = small.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = sharper
    inputs = job(model, empty(5))
    got, expected = ours(inputs, pool=on()), stock(inputs)
    assert error(got.samples, expected) < 1e-4 < error(got.samples, stock(inputs, model=small))
    assert names(got.report) == ["cpu", "attic:0"]
    monkeypatch.setitem(pools.warm_pools()[-1].pool.remotes["attic"].versions, "Python", "3.99")
    got = ours(inputs | {"model": model.clone()}, pool=on())
    assert error(got.samples, expected) < 1e-4
    assert names(got.report) == ["cpu"]
    assert any("another Python" in note for note in got.report["notes"])


def test_a_second_comfyui_is_told_that_it_is_busy_and_cancel_keeps_the_workers(small, attic, monkeypatch):
    inputs, expected = long_job(small)
    cancelled(inputs, "RunModelCall", 9, pool=on(stages=2))
    workers = attic.workers()
    with monkeypatch.context() as other, pytest.raises(MachineError, match="attic is busy"):
        other.setattr(machines, "CALLER", "another")
        on()
    assert error(ours(inputs, pool=on(stages=2)).samples, expected) < 1e-4
    assert attic.workers() == workers != []


def test_the_doctor_checks_each_machine(attic, relist):
    from sparsp_core.diagnostics import doctor

    relist(attic=attic.entry, cellar=attic.entry | {"key_file": "missing.key"})
    report, well = doctor.examine(on())
    assert (well, report.count("FAILED: ")) == (False, 1)
    for line in (
        "attic offers cpu, cpu",
        "FAILED: The machine cellar",
        "network between this machine and attic",
        "2 ranks",
    ):
        assert line in report


def test_two_other_machines_alone_sample_and_decode(small, vae, attic, relist, tmp_path):
    from sparsp_core.engine import pools

    inputs, expected = long_job(small, steps=2)
    with contextlib.closing(Served(tmp_path / "cellar")) as cellar:
        relist(attic=attic.entry, cellar=cellar.entry)
        got = ours(inputs, vae=vae, pool=on("attic:0,cellar:0,attic:1", stages=1, transport="shared"))
        assert not [c for c in cellar.workers()[0].net_connections() if c.status == psutil.CONN_LISTEN]
        pools.release()
    assert error(got.samples, expected) < 1e-4
    assert sorted(names(got.report)) == ["attic:0", "attic:1", "cellar:0"]
    local = ours(inputs, vae=vae, pool=on("cpu"))
    frames = (torch.tensor(mp4.read_planes(run.video.get_stream_source())[40]).float() for run in (got, local))
    assert error(*frames) < 0.02


def test_auto_leaves_out_a_slow_link_and_a_cut_one_costs_only_time(small, cable, attic, monkeypatch):
    from sparsp_core.pool import hosting
    from sparsp_core.remote import client

    assert max(client.SILENT_SECONDS, hosting._FROZEN_SECONDS) < 20
    monkeypatch.setattr(client, "SILENT_SECONDS", 3)
    inputs, expected = long_job(small)
    cable.bytes_per_second = 1e6
    got = ours(inputs, pool=on("auto", transport="shared"))
    assert names(got.report) == ["cpu"]
    assert 0.3e6 < got.report["machines"]["attic"]["bytes_per_second"] < 1.1e6
    assert any("attic" in note and "is left out" in note for note in got.report["notes"])
    cable.bytes_per_second = float("inf")
    with before("RunModelCall", 20, lambda *_: setattr(cable, "is_cut", True)):
        got = ours(inputs | {"seed": 4}, pool=on(stages=2, transport="shared"))
    assert error(got.samples, long_job(small, seed=4)[1]) < 1e-4 < error(got.samples, expected)
    assert any("attic gave no sign of life" in note for note in got.report["notes"])
    assert names(got.report) == ["cpu"]


def test_a_machine_that_dies_is_named_and_the_run_goes_on_from_its_journal(small, relist, tmp_path):
    inputs, expected = long_job(small)
    with contextlib.closing(Served(tmp_path / "attic")) as attic:
        relist(attic=attic.entry)
        jobs, workers = [], []

        def count(*_):
            jobs.append(None)
            if len(jobs) == 24:
                workers.extend(attic.workers())
                attic.process.kill()

        with before("RunModelCall", tuple(range(99)), count):
            got = ours(inputs, pool=on(stages=2))
    assert error(got.samples, expected) < 1e-4
    assert 30 < len(jobs) < 24 + 30 - 10  # a whole run has 30
    assert any(note.startswith("The machine attic") for note in got.report["notes"])
    until(lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers))


def test_a_machine_whose_direct_link_is_cut_goes_on_over_tls(small):
    host = os.getpid()

    def cutting(attend, *args, **options):
        for connection in psutil.Process().net_connections() if os.getpid() != host else ():  # a worker has only gloo's
            if connection.status == psutil.CONN_ESTABLISHED:
                with socket.fromfd(connection.fd, connection.family, connection.type) as link:
                    link.shutdown(socket.SHUT_RDWR)
        return attend(*args, **options)

    model = small.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = cutting
    inputs, expected = long_job(model)
    got = ours(inputs, pool=on(stages=2, transport="distributed"))
    assert error(got.samples, expected) < 1e-4
    assert (names(got.report), got.report["layout"]["transport"]) == (["cpu", "attic:0"], "shared")
    assert any("went on through the machines' TLS channel" in note for note in got.report["notes"])


def test_an_upload_that_stands_still_is_named(relist, attic, monkeypatch):
    from sparsp_core.remote import tls
    from sparsp_core.weights import remote

    def promised_but_not_sent(self, **values):
        tell(self, **values | ({"size": values["size"] + 1} if "digest" in values else {}))

    assert tls.STALL_SECONDS <= 30
    tell = tls.TlsSocket.send_json
    monkeypatch.setattr(remote, "STALL_SECONDS", 1)
    monkeypatch.setattr(tls.TlsSocket, "send_json", promised_but_not_sent)
    inputs, expected = long_job(load("never_arrives", random_models.wan(heads=1, layers=3)))
    got = ours(inputs, pool=on(stages=2))
    assert error(got.samples, expected) < 1e-4
    assert any("attic took no weights for 1 s" in note for note in got.report["notes"])
