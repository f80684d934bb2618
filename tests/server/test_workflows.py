"""Each shipped workflow runs, with tiny models in place of the real ones."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from scripts import random_models
from scripts.comfyui import ROOT
from scripts.submit import submit
from sparsp_core.video import mp4
from tests.server.kit import path_of, twin

NEWER = ("ltx2_with_audio", "minimax_h3")
NAMES = [
    pytest.param(p.stem, marks=[pytest.mark.newer] * (p.stem in NEWER)) for p in sorted(ROOT.glob("workflows/*.json"))
]
FRAMES = {
    "toy_demo": 321,
    "wan22_i2v_five_seconds": 81,
    "wan22_5b": 9,
    "prompt_timeline": 385,
    "video_to_video": 93,
    "ltx_video_long": 497,
}
FRAMES |= {
    "wan21_one_minute": 113,
    "wan22_i2v_one_minute": 113,
    "hunyuan_video": 73,
    "ltx2_with_audio": 97,
    "minimax_h3": 37,
}


def tiny_weights(file):
    if "ltx" in file:
        return random_models.ltx(audio="ltx-2" in file, layers=2)
    if file.startswith(("hunyuan", "minimax")):
        return (random_models.hunyuan(1, (1, 1)) if "hunyuan" in file else random_models.minimax(1, 2)), None
    channels = {"in_dim": 48, "out_dim": 48} if "5B" in file else {"in_dim": 36 if "i2v" in file else 16}
    return random_models.wan(1, 2, seed=len(file), **channels), None


def shrink(node, name, models):
    kind, inputs = node["class_type"], node["inputs"]
    file = next((value for value in inputs.values() if str(value).endswith(".safetensors")), "")
    if kind in ("UNETLoader", "CheckpointLoaderSimple"):
        weights, config = tiny_weights(file)
        random_models.save(weights, models / "diffusion_models" / file, config)
        node.update(class_type="TestCheckpoint", inputs={"unet_name": file})
    elif kind == "LoraLoaderModelOnly":
        random_models.save(random_models.lora(tiny_weights(file)[0], 1), models / "loras" / file)
    elif "CLIPLoader" in kind or kind == "LTXAVTextEncoderLoader":
        node.update(
            class_type="TestClip", inputs={"width": 4096 if "umt5" in file else 64, "masked": "CLIPLoader" in kind}
        )
    elif file == "wan_2.1_vae.safetensors":
        inputs["vae_name"] = "sparsp_toy_vae.safetensors"
    elif file == "wan2.2_vae.safetensors":
        node.update(class_type="TestWan22Vae", inputs={})
    elif kind.endswith("VAELoader"):
        sizes = (16, 4, 8) if "hunyuan" in file else (8, 1, 16)
        node.update(class_type="TestVae", inputs=dict(zip(("channels", "stride", "cell"), sizes, strict=True)))
    elif kind == "VAEDecodeTiled":
        node.update(class_type="VAEDecode", inputs={key: inputs[key] for key in ("samples", "vae")})
    inputs |= {key: 64 for key in ("width", "height") if key in inputs}
    inputs |= {key: value for key, value in (("steps", 2), ("devices", "cpu,cpu")) if key in inputs}
    if inputs.get("seconds") in (10, 60):
        inputs["seconds"] = 7
    if name == "wan22_5b" and "seconds" in inputs:  # its VAE is large
        inputs |= {"seconds": 0.3, "width": 32, "height": 32}


@pytest.mark.parametrize("name", NAMES)
def test_a_workflow_runs(server, comfy_base, name):
    Image.new("RGB", (80, 60), "teal").save(server.base / "input" / "example.png")
    mp4.write_segment(
        server.base / "input" / "your_video.mp4", np.zeros((93, 32, 32, 3), np.uint8), 16, 20, lambda: None
    )
    graph = twin(name)
    for node in graph.values() if name != "toy_demo" else ():
        shrink(node, name, server.base / "models")
    outcome = submit(server, graph)
    assert len(outcome.report["workers"]) == 2
    (video,) = (output["images"][0] for output in outcome.outputs.values() if "images" in output)
    first, *_, last = frames = mp4.read_planes(path_of(server, video))
    assert len(frames) == FRAMES[name]
    assert first.std() > 1
    assert (first != last).any()
    if name == "wan22_5b":
        server.request("/free", {"unload_models": True, "free_memory": True})
    assert (ROOT / "workflows" / f"{name}.jpg").is_file()
    assert name in server.request("/workflow_templates")["comfyui-sparsp"]


def downloads(value):
    """Each model that a workflow names anywhere in it, with its folder and address."""
    if isinstance(value, dict) and {"name", "directory", "url"} <= value.keys():
        yield value["name"], (value["directory"], value["url"].partition("?")[0])
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from downloads(inner)


def test_every_model_has_the_link_and_folder_of_the_stock_templates():
    packages = [
        file for folder in sys.path for file in Path(folder).glob("comfyui_workflow_templates*/templates/*.json")
    ]
    stock = {entry for file in packages for entry in downloads(json.loads(file.read_bytes()))}
    known = {name for name, _ in stock}
    for file in ROOT.glob("workflows/*.json"):
        ours = dict(downloads(json.loads(file.read_bytes())))
        loaded = {value for node in twin(file.stem).values() for value in map(str, node["inputs"].values())}
        assert ours.keys() == {name for name in loaded if name.endswith(".safetensors") and "sparsp_toy" not in name}
        for name, link in ours.items():
            assert (name, link) in stock or (file.stem in NEWER and name not in known), name
