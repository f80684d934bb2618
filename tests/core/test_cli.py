"""The command line's parts that need no server."""

import contextlib
import json
import re
import subprocess
import sys

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from sparsp_core.cli import workflow
from sparsp_core.cli.main import main
from sparsp_core.cli.plan import describe
from sparsp_core.errors import InputError
from sparsp_core.planner.blocks import BlockSettings
from sparsp_core.planner.profiles import MODELS
from sparsp_core.video import mp4
from testkit.comfyui import ROOT

GRAPH = {"1": {"class_type": "CLIPTextEncode", "inputs": {"text": "un renard é 狐"}}}
HAS_RUN = {"1": {**GRAPH["1"], "is_changed": [0]}}


def png(path, **texts):
    info = PngImagePlugin.PngInfo()
    for key, value in texts.items():
        info.add_text(key, json.dumps(value))
    Image.new("RGB", (4, 4)).save(path, "PNG", pnginfo=info)


def video(path, **texts):
    mp4.write_segment(piece := path.with_name("piece"), np.zeros((2, 16, 16, 3), np.uint8), 16, 19, lambda: None)
    mp4.join([piece], path, 16, texts)


def commented_video(path, **texts):
    with av.open(str(path), "w", format="mp4") as file:
        if texts:
            file.metadata["comment"] = json.dumps({key: json.dumps(value) for key, value in texts.items()})
        stream = file.add_stream("libx264", rate=16)
        file.mux(stream.encode(av.VideoFrame(640, 480, "yuv420p")) + stream.encode())


@pytest.mark.parametrize("write", [png, video, commented_video])
def test_the_workflow_inside_a_picture_or_a_video_is_read(tmp_path, write):
    write(path := tmp_path / "saved", workflow={"nodes": []}, prompt=HAS_RUN)
    assert workflow.read(path) == GRAPH
    write(path)
    with pytest.raises(InputError, match="carries no workflow"):
        workflow.read(path)


@pytest.fixture(scope="module", params=[png, video])
def saved(request, tmp_path_factory):
    request.param(path := tmp_path_factory.mktemp("saved") / "file", prompt=GRAPH)
    return path.read_bytes(), path


@given(st.integers(0, 1200), st.binary(max_size=8), st.booleans())
def test_a_damaged_file_is_read_or_refused(saved, where, junk, torn):
    data, path = saved
    path.write_bytes(data[:where] + junk + (b"" if torn else data[where + len(junk) :]))
    with contextlib.suppress(InputError):
        assert len(workflow.read(path)) == 1


def test_another_kind_of_file_is_named_as_that(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.jpg")
    with pytest.raises(InputError, match=r"is not a workflow\. Give a JSON file"):
        workflow.read(tmp_path / "a.jpg")


def test_planning_sparse_attention_without_torch_says_so():
    code = (
        "import sys; sys.modules['torch'] = None; from sparsp_core.cli.main import main; "
        "sys.exit(main(['plan', '--attention', 'radial']))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr.startswith("error: --attention radial needs torch")) == (1, True)


def test_only_a_model_with_a_feature_cache_is_planned_with_one():
    for name, cached in (("wan-14b", True), ("ltx-2b", False)):
        work = describe(MODELS[name], (768, 512), 497, 8, 1, BlockSettings(context_mode="paper"))
        assert (work.plan.settings.lookahead_latents > 0) == cached


def planned(capsys, line, *arguments):
    assert main(["plan", "--stages", "1", *arguments]) == 0
    return float(re.search(rf"^{line} +(?:up to )?([0-9.]+) GB", capsys.readouterr().out, re.MULTILINE)[1])


def test_the_plan_counts_each_expert_once_in_ram_and_half_the_traffic_in_int8(capsys):
    assert planned(capsys, "RAM", "--model", "wan-a14b") - planned(capsys, "RAM") == pytest.approx(14, abs=1)
    assert planned(capsys, "Traffic", "--link-precision", "INT8") / planned(capsys, "Traffic") == pytest.approx(
        0.53, 0.05
    )
