"""The run command on a connection that fails, and with a stranger's text."""

import contextlib
import json
import signal
import socket
import subprocess
import urllib.parse

import pytest

from tests.network.cable import Cable
from tests.server.kit import eventually, frames_in, toy_job
from tests.server.test_headless import PROGRAM, command

ESCAPE = "\x1b]0;owned\x07\x9b2J"


@pytest.fixture
def cable(server):
    with contextlib.closing(Cable(urllib.parse.urlsplit(server.address).port)) as made:
        yield made
    assert eventually(lambda: server.request("/interrupt", {}) or not server.request("/queue")["queue_running"])
    (server.base / "gate").unlink(missing_ok=True)


@contextlib.contextmanager
def running(graph, address, folder, *options):
    (folder / "w.json").write_text(json.dumps(graph.nodes))
    arguments = [*PROGRAM, "run", "w.json", "--server", address, *options]
    with subprocess.Popen(
        arguments,
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # a background job ignores it
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def held_job(server, seed):
    """It waits at the gate, with some blocks finished."""
    (server.base / "gate").write_text("2")
    (server.base / "held").unlink(missing_ok=True)
    return toy_job(server, seconds=12, seed=seed)


@pytest.mark.parametrize("silently", [False, True])
def test_a_job_that_ends_while_the_connection_is_down_is_fetched_whole(server, cable, tmp_path, silently):
    with running(held_job(server, 70 + silently), cable.address, tmp_path) as process:
        assert eventually((server.base / "held").exists)
        cable.is_cut = True
        (server.base / "gate").unlink()
        assert eventually(lambda: not server.request("/queue")["queue_running"])
        cable.is_cut = False
        if not silently:
            cable.drop()
        assert process.wait(90) == 0, process.stderr.read()
    blocks = tmp_path.glob("output/blocks/*/*.mp4")
    assert frames_in(next(tmp_path.glob("output/*.mp4"))) == sum(map(frames_in, blocks)) == 193


@pytest.mark.parametrize("cut", [False, True])
def test_ctrl_c_cancels_its_own_prompt_or_says_that_it_could_not(server, cable, tmp_path, cut):
    with running(held_job(server, 72 + cut), cable.address, tmp_path) as process:
        assert eventually((server.base / "held").exists)
        cable.is_cut = cut
        process.send_signal(signal.SIGINT)
        assert ("may go on there" if cut else "Cancelled.") in process.communicate(timeout=30)[1]
    assert process.returncode == 130
    assert eventually(lambda: bool(server.request("/queue")["queue_running"]) == cut)


def test_ctrl_c_during_an_upload_sends_no_interrupt(server, tmp_path):
    graph = toy_job(server, seconds=1)
    graph.add("LoadImage", "Start", image="")
    (tmp_path / "a.png").write_bytes(b"picture")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(60)
        address, options = f"127.0.0.1:{mute.getsockname()[1]}", ("--upload", "Start.image=a.png")
        with running(graph, address, tmp_path, *options) as process, mute.accept()[0] as upload:
            assert upload.recv(100).startswith(b"POST /upload")
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        mute.settimeout(0.1)
        with pytest.raises(TimeoutError):
            mute.accept()


def test_a_workflows_text_cannot_steer_the_terminal(server, tmp_path):
    graph = toy_job(server, seconds=1, steps=1, filename_prefix="a\x9b2J")
    graph.add("PreviewAny", ESCAPE, source=graph.add("PrimitiveString", value=f"shown{ESCAPE}"))
    graph.nodes[graph.saved.node]["inputs"]["filename_prefix"] = "b\x9b2J"
    (tmp_path / "w.json").write_text(json.dumps(graph.nodes))
    runs = [
        command("run", "w.json", "--server", server.address, *more, cwd=tmp_path) for more in ((), ("--set", "x.y=1"))
    ]
    assert [done.returncode for done in runs] == [0, 1]
    for done, text in zip(runs, (runs[0].stdout, runs[1].stderr), strict=True):
        assert "\\x1b]0;owned\\x07\\x9b2J" in text
        assert not set("\x1b\x07\x9b") & set(done.stdout + done.stderr)
