"""The command line, the documented client and the ways of installing the pack."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import tomllib
from PIL import Image

from testkit import comfyui
from testkit.comfyui import ROOT
from testkit.server import Server
from testkit.submit import submit
from tests.server.kit import eventually, frames_in, path_of, replica, toy_job, workers_of

DEMO = ROOT / "workflows" / "api" / "toy_demo.json"
SHORT = ["--set", "size and length.seconds=8", "--set", "Sampler.steps=2"]


PROGRAM = (sys.executable, ROOT / "sparsp_core" / "__main__.py")


def command(*arguments, cwd, program=PROGRAM, **more):
    return subprocess.run([*program, *arguments], cwd=cwd, capture_output=True, text=True, **more)


def test_run_saves_blocks_the_report_and_the_video(server, tmp_path):
    done = command("run", DEMO, "--server", server.address, *SHORT, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "100%" in done.stderr
    assert frames_in(done.stdout.splitlines()[-1]) == sum(map(frames_in, tmp_path.glob("output/blocks/*/*.mp4"))) == 129
    assert json.loads(next(tmp_path.glob("output/report*.json")).read_text())["settings"]["steps"] == 2


def test_a_saved_video_runs_again_and_its_deletion_is_named(server, tmp_path):
    (tmp_path / "w.json").write_text(json.dumps(toy_job(server, seconds=1, filename_prefix="狐").nodes))
    on_windows = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    done = command("run", "w.json", "--server", server.address, cwd=tmp_path, env=on_windows)
    assert (done.returncode, "\\u72d0_00001_.mp4" in done.stdout) == (0, True), done.stderr
    again = ("run", "output/狐_00001_.mp4", "--server", server.address, "--set", "SparSPSampler.seed=77")
    assert command(*again, cwd=tmp_path).returncode == 0
    assert frames_in(tmp_path / "output" / "狐_00002_.mp4") == 17
    (server.base / "output" / "狐_00002_.mp4").unlink()
    done = command(*again, "--output", "last", cwd=tmp_path)
    assert (done.returncode, "was deleted or moved" in done.stderr) == (1, True), done.stderr
    assert list(tmp_path.glob("last/*.latent"))


def test_run_ends_when_its_prompt_is_cleared_from_the_queue(server, tmp_path):
    server.request("/prompt", {"prompt": toy_job(server, seconds=600, pause=0.2).nodes})
    arguments = [*PROGRAM, "run", DEMO, "--server", server.address]
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as waiting:
        try:
            assert eventually(lambda: [len(entries) for entries in server.request("/queue").values()] == [1, 1])
            server.request("/queue", {"clear": True})
            assert "removed from ComfyUI's queue" in waiting.communicate(timeout=60)[1]
            assert waiting.returncode == 1
        finally:
            waiting.kill()
            assert eventually(lambda: server.request("/interrupt", {}) or not server.request("/queue")["queue_running"])


def test_run_uploads_an_image(server, tmp_path):
    graph = toy_job(server, seconds=1)
    image = graph.add("LoadImage", "Start", image="missing.png")
    graph.add("SaveImage", images=image)
    (tmp_path / "w.json").write_text(json.dumps(graph.nodes))
    Image.new("RGB", (8, 8), "red").save(tmp_path / "my é.png")
    refused = command("run", "w.json", "--server", server.address, cwd=tmp_path)
    assert (refused.returncode, "missing.png" in refused.stderr) == (1, True)
    done = command("run", "w.json", "--server", server.address, "--upload", "start.image=my é.png", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert Image.open(next(tmp_path.glob("output/*.png"))).getpixel((0, 0)) == (255, 0, 0)


def test_run_exits_with_the_servers_reason(server, tmp_path):
    done = command("run", DEMO, "--server", server.address, "--set", "Pool.devices=tpu", cwd=tmp_path)
    assert done.returncode == 1
    assert "devices has the entry 'tpu'" in done.stderr


def test_a_reader_that_leaves_early_causes_no_error_message():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as pipe:
        done = subprocess.run(
            [sys.executable, "-m", "sparsp_core", "plan"], cwd=ROOT, stdout=pipe, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (1, b"")


def test_the_documented_client_works(server, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "headless.md").read_text(encoding="utf-8"), re.DOTALL)
    graph = toy_job(server, seconds=4, seed=21)
    (tmp_path / "w.json").write_text(json.dumps(graph.nodes))
    done = command(server.address, "w.json", cwd=tmp_path, program=(sys.executable, "-c", code))
    assert done.returncode == 0, done.stderr
    assert sum(map(frames_in, tmp_path.glob("*.mp4"))) == 65


def test_the_doctor_passes_here(host, tmp_path):
    done = command("doctor", "--devices", "cpu,cpu", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert all(
        part in done.stdout
        for part in ("GB/s", "kernel: portable", "2 ranks, ulysses", "33 frames", "All checks passed")
    )


def test_the_package_files_agree_and_leave_torch_alone():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert project["project"]["dependencies"] == (ROOT / "requirements.txt").read_text().split()
    assert not [name for name in project["project"]["dependencies"] if "torch" in name]
    assert re.fullmatch(
        r"(?!.*comfyui)[a-z][a-z0-9]*([-_.][a-z0-9]+)*", project["project"]["name"]
    )  # the registry's rules


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed elsewhere."""
    folder = tmp_path_factory.mktemp("repository") / "pack"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", "__pycache__", ".*_cache"))
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test"],
    ):
        subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("way", ["git", "archive"])
def test_an_installed_pack_runs_the_demo_under_an_isolated_python(host, repository, tmp_path, way):
    base = tmp_path / "Mes vidéos"
    target = base / "custom_nodes" / "SparSP für alle"
    if way == "git":
        subprocess.run(["git", "clone", "-q", repository.as_uri(), target], check=True)
    else:
        subprocess.run(["git", "archive", "-o", tmp_path / "pack.zip", "HEAD"], cwd=repository, check=True)
        ignored = subprocess.check_output(["git", "ls-files", "-ciX", ".comfyignore"], cwd=repository, text=True)
        with zipfile.ZipFile(tmp_path / "pack.zip") as archive:
            archive.extractall(target, {n for n in archive.namelist() if n[-1] != "/"} - set(ignored.splitlines()))
        assert not (target / "tests").exists()
        assert not [path for path in target.rglob("*.py") if '"pip"' in path.read_text(encoding="utf-8")]
    graph = replica("toy_demo")
    next(node for node in graph.values() if "seconds" in node["inputs"])["inputs"]["seconds"] = 6
    with Server(host, base, pack=None, python_flags=["-I"], flags=["--cpu", "--disable-metadata"]) as installed:
        (video,) = (output["images"][0] for output in submit(installed, graph).outputs.values())
        assert all("-I" in w.cmdline() and str(target) in w.cmdline()[-1] for w in workers_of(installed))
    assert frames_in(path := path_of(installed, video)) == 97
    assert b"SparSPSampler" not in path.read_bytes()


def test_a_wheel_gives_the_command_line(repository, tmp_path):
    comfyui.pip("wheel", "--quiet", "--no-deps", "-w", tmp_path, repository)
    comfyui.pip("install", "--quiet", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl"))
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    program = shutil.which("sparsp", path=tmp_path / "site" / "bin")
    done = subprocess.run([program, "plan"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "Layout" in done.stdout, done.stderr
