"""Stopping, cancelling, killing and freeing a real ComfyUI."""

import base64
import os
import socket
import urllib.error
import urllib.parse
from pathlib import Path

import psutil
import pytest

from sparsp_core.cli.client import ServerError
from testkit.submit import submit
from tests.host.kit import error
from tests.server.kit import eventually, frames_in, gone, latents, path_of, start, toy_job, workers_of


def at_block(index, act):
    return lambda kind, data: kind == "sparsp.block" and data["index"] == index and act(data)


def test_stop_keeps_the_finished_part_and_is_not_cached_as_whole(server):
    graph = toy_job(server, pause=0.1, seed=11)
    stopped = submit(server, graph, at_block(1, lambda data: server.request("/sparsp/stop", data)))
    part = latents(server, stopped, graph.saved)
    assert not stopped.report["complete"]
    assert frames_in(path_of(server, stopped.outputs[graph.sampler.node]["images"][0])) == 4 * part.shape[2] - 3 < 193
    whole = submit(server, graph)
    assert whole.report["resumed_blocks"] == stopped.report["finished_blocks"] >= 2
    assert error(latents(server, whole, graph.saved)[:, :, : part.shape[2]], part) == 0
    assert sum(block["frames"] for block in whole.of_kind("sparsp.block")) == 193


def test_cancel_leaves_a_playable_file(server):
    with pytest.raises(ServerError, match="cancelled"):
        submit(server, toy_job(server, pause=0.1, seed=12), at_block(1, lambda _: server.request("/interrupt", {})))
    status = server.request("/sparsp/runs")[-1]["status"]
    assert status["phase"] == "cancelled"
    assert frames_in(path_of(server, status["videos"][0])) >= 29


def test_a_browser_that_reads_nothing_does_not_hold_up_the_run(server):
    graph, address = toy_job(server, seconds=4, seed=16), urllib.parse.urlsplit(server.address)
    inputs = graph.nodes[graph.sampler.node]["inputs"]
    inputs["model"] = [graph.add("TestClog", model=inputs["model"]).node, 0]
    with socket.create_connection((address.hostname, address.port), timeout=60) as browser:
        headers = f"Host: {address.netloc}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13"
        key = base64.b64encode(bytes(16)).decode()
        browser.sendall(f"GET /ws?clientId=asleep HTTP/1.1\r\n{headers}\r\nSec-WebSocket-Key: {key}\r\n\r\n".encode())
        received = bytearray(browser.recv(4096))
        prompt = server.request("/prompt", {"prompt": graph.nodes, "client_id": "asleep"})["prompt_id"]
        assert eventually(lambda: server.request(f"/history/{prompt}"), 120)
        while b"execution_success" not in received[-(2**21) :]:
            received += (more := browser.recv(2**20))
            assert more
    assert received.index(b"sparsp.block") > 2**25
    outputs = server.request(f"/history/{prompt}")[prompt]["outputs"]
    assert frames_in(path_of(server, outputs[graph.sampler.node]["images"][0])) == 65


@pytest.mark.parametrize("body", [{}, [], {"node": [], "prompt_id": 1}, {"node": "../x", "prompt_id": ""}])
def test_the_stop_route_refuses_nonsense(server, body):
    with pytest.raises(urllib.error.HTTPError, match=r"40[04]"):
        server.request("/sparsp/stop", body)


def test_a_killed_comfyui_leaves_nothing_behind_and_its_job_resumes(host, server, tmp_path):
    expected = toy_job(server, pause=0.1, seed=13, sampler_name="uni_pc")
    named_memory, workers = set(Path("/dev/shm").glob("*")), []
    with start(host, tmp_path) as doomed:

        def beside_another_then_kill(_):
            workers.extend(workers_of(doomed))
            doomed.process.kill()

        whole = latents(server, submit(server, expected), expected.saved)  # its pool stays up beside the other's
        with pytest.raises(ServerError, match="closed the connection"):
            submit(doomed, expected, at_block(3, beside_another_then_kill))
    assert len(workers) == 2
    assert gone(workers)
    assert set(Path("/dev/shm").glob("*")) <= named_memory
    with start(host, tmp_path) as again:
        resumed = submit(again, expected)
        assert resumed.report["resumed_blocks"] >= 4
        assert error(latents(again, resumed, expected.saved), whole) < 1e-4


def test_workers_listen_nowhere_and_free_releases_them(server):
    submit(server, toy_job(server, seconds=1, seed=14))
    workers = workers_of(server)
    assert len(workers) == 2
    assert not [connection for worker in workers for connection in worker.net_connections("all")]
    server.free(lambda: not workers_of(server))
    assert gone(workers)
    if os.name != "nt":
        maps = psutil.Process(server.process.pid).memory_maps
        assert eventually(lambda: not [area for area in maps() if "memfd:sparsp" in area.path], 10)


def test_idle_workers_end_by_themselves(server):
    graph, workers = toy_job(server, seconds=1, seed=15), []
    next(node for node in graph.nodes.values() if node["class_type"] == "SparSPPool")["inputs"]["idle_minutes"] = 0.02
    submit(server, graph, at_block(0, lambda _: workers.extend(workers_of(server))))
    assert workers
    assert gone(workers)


@pytest.mark.parametrize("used", [True, False])
def test_workers_start_while_the_nodes_before_the_sampler_still_run(server, used):
    server.free(lambda: not workers_of(server))
    graph = toy_job(server, seconds=1, seed=17)
    sampler = graph.nodes[graph.sampler.node]["inputs"]
    held = graph.add("TestAwaitWorkers", model=sampler["model"], seconds=60 if used else 2)
    if used:
        sampler["model"] = [held.node, 0]
    else:  # a SparSP node that no output needs
        wanted = {name: sampler[name] for name in ("positive", "negative", "latent_image", "steps")}
        graph.nodes[graph.saved.node]["inputs"]["samples"] = [graph.add("KSampler", model=held, **wanted).node, 0]
        graph.nodes[graph.sampler.node] = {"class_type": "SparSPModel", "inputs": {"model": [held.node, 0]}}
    submit(server, graph)
    assert f"workers before the sampler: {2 * used}" in server.log.read_text()
    assert len(workers_of(server)) == 2 * used


@pytest.mark.parametrize(("route", "asked_before"), [("/interrupt", False), ("/free", False), ("/free", True)])
def test_a_worker_that_is_frozen_as_it_starts_holds_up_nothing(server, route, asked_before):
    server.free(lambda: not workers_of(server))
    seed = len(route) + asked_before
    graph, frozen = toy_job(server, seconds=1, steps=1, seed=seed), []
    if asked_before:  # a computed pool starts no earlier than its sampler, so the first request is waiting by then
        sampler = graph.nodes[graph.sampler.node]["inputs"]
        sampler["model"] = [graph.add("TestAwaitWorkers", model=sampler["model"], seconds=2).node, 0]
        graph.nodes[sampler["pool"][0]]["inputs"]["devices"] = [graph.add("PrimitiveString", value="cpu,cpu").node, 0]
    server.request("/prompt", {"prompt": graph.nodes})
    if asked_before:
        server.request(route, {"unload_models": True})
    while not frozen:
        frozen = workers_of(server)[:1]
    frozen[0].suspend()
    assert eventually(lambda: "Starting workers" in str(server.request("/sparsp/runs")[-1:]))
    server.request(route, {"unload_models": True})
    assert gone(frozen)
    assert submit(server, toy_job(server, seconds=1, steps=1, seed=20 + seed)).report["complete"]
    assert "made no progress" not in server.log.read_text()
