"""Each shipped workflow runs, with tiny models in place of the real ones."""

import json
import re
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import scipy.io.wavfile
from PIL import Image

from sparsp_core.video import mp4
from testkit.comfyui import ROOT
from testkit.submit import submit
from tests.server.kit import path_of, replica
from tests.server.tiny import shrink

NEWER = ("infinite_talk", "ltx2_with_audio", "minimax_h3", "ltx2_one_minute", "minimax_h3_one_minute")
NEWER += ("minimax_h3_from_image", "minimax_h3_references", "ltx2_from_image", "minimax_h3_film")
NAMES = [
    pytest.param(p.stem, marks=[pytest.mark.newer] * (p.stem in NEWER)) for p in sorted(ROOT.glob("workflows/*.json"))
]
FRAMES = {
    "toy_demo": 321,
    "toy_film": 146,
    "wan22_film": 162,
    "minimax_h3_film": 367,
    "wan22_i2v_five_seconds": 81,
    "wan22_5b": 9,
    "prompt_timeline": 385,
    "video_to_video": 93,
    "ltx_video_long": 497,
}
FRAMES |= {
    "wan21_one_minute": 113,
    "wan22_i2v_one_minute": 113,
    "infinite_talk": 501,
    "hunyuan_video": 9,
    "hunyuan_video_15": 9,
    "ltx2_with_audio": 97,
    "minimax_h3": 124,
    "minimax_h3_from_image": 719,
    "minimax_h3_references": 719,
    "ltx2_from_image": 753,
    "ltx2_one_minute": 1497,
    "minimax_h3_one_minute": 1450,
}


RATE = 16000
SPEECH = 0.5 * np.sin(2 * np.pi * 10 * (np.arange(21 * RATE) / RATE + 10) ** 2)  # a rising tone, so a delay would show


def assert_streamed_and_spoken(outcome, path):
    assert outcome.report["settings"]["context_mode"] == "chain"
    assert len(outcome.of_kind("sparsp.block")) == outcome.report["blocks"] > 5
    with av.open(str(path)) as file:
        assert file.streams.video[0].average_rate == outcome.report["settings"]["fps"] == 25
        heard = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    assert len(heard) / RATE == pytest.approx(501 / 25, abs=0.1)
    assert np.corrcoef(heard[: 20 * RATE], SPEECH[: 20 * RATE])[0, 1] > 0.99


@pytest.mark.parametrize("name", NAMES)
def test_a_workflow_runs(server, comfy_base, name):
    scipy.io.wavfile.write(server.base / "input" / "your_speech.wav", RATE, SPEECH.astype(np.float32))
    Image.new("RGB", (80, 60), "teal").save(server.base / "input" / "example.png")
    mp4.write_segment(
        server.base / "input" / "your_video.mp4", np.zeros((93, 32, 32, 3), np.uint8), 16, 20, lambda: None
    )
    graph = replica(name)
    for node in graph.values() if not name.startswith("toy") else ():
        shrink(node, name, server.base / "models")
    outcome = submit(server, graph)
    statuses = {status["node"]: status for status in outcome.of_kind("sparsp.status")}
    spread = [key for key, node in graph.items() if node["class_type"].startswith(("SparSPSampler", "SparSPVAEDecode"))]
    assert len(spread) == 1 + (name == "ltx2_from_image")
    assert {len(statuses[key]["workers"]) for key in [*spread, *statuses]} == {2}
    files = [file for output in outcome.outputs.values() for file in output.get("images", ())]
    (video,) = (file for file in files if file["type"] == "output")
    first, *_, last = frames = mp4.read_planes(path_of(server, video))
    assert len(frames) == FRAMES[name]
    assert first.std() > 1
    assert (first != last).any()
    if name == "infinite_talk":
        assert_streamed_and_spoken(outcome, path_of(server, video))
    if name in ("ltx2_one_minute", "minimax_h3_one_minute"):
        assert len(outcome.of_kind("sparsp.block")) > 5
        with av.open(str(path_of(server, video))) as file:
            heard = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
            seconds = len(frames) / file.streams.video[0].average_rate
            assert len(heard) / file.streams.audio[0].rate == pytest.approx(float(seconds), abs=0.05)
        assert min(piece.std() for piece in np.array_split(heard, 300)) > 1e-3
    if name == "wan22_5b":
        server.request("/free", {"unload_models": True, "free_memory": True})
    assert (ROOT / "workflows" / f"{name}.jpg").is_file()
    assert name in server.request("/workflow_templates")["comfyui-sparsp"]


def downloads(value):
    """Each model that a workflow names anywhere in it, with its folder and address."""
    if isinstance(value, dict) and {"name", "directory", "url"} <= value.keys():
        yield value["name"], (value["directory"], value["url"].partition("?")[0])
    if isinstance(value, str):  # a note's link, into a repository that has ComfyUI's folders
        for link in re.finditer(r"https://[^\s()]+/split_files/(\w+)/([^\s()/]+\.safetensors)", value):
            yield link[2], (link[1], link[0])
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from downloads(inner)


def test_every_model_has_the_link_and_folder_of_the_stock_templates():
    packages = [
        file for folder in sys.path for file in Path(folder).glob("comfyui_workflow_templates*/templates/*.json")
    ]
    stock = {entry for file in packages for entry in downloads(json.loads(file.read_bytes()))}
    known = {name for name, _ in stock}
    for file in ROOT.glob("workflows/*.json"):
        ours = dict(downloads([node["properties"] for node in json.loads(file.read_bytes())["nodes"]]))
        loaded = {value for node in replica(file.stem).values() for value in map(str, node["inputs"].values())}
        assert ours.keys() == {name for name in loaded if name.endswith(".safetensors") and "sparsp_toy" not in name}
        for name, link in ours.items():
            assert (name, link) in stock or (file.stem in NEWER and name not in known), name
