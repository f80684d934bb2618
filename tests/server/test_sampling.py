"""Through a real ComfyUI's API: equality with stock, the stream, the outputs and the errors."""

import io
import json
import urllib.parse
from pathlib import Path

import av
import pytest

from sparsp_core.cli.client import ServerError
from testkit import random_models
from testkit.graph import inputs_of
from testkit.submit import submit
from tests.core.test_video import packets
from tests.host.kit import error
from tests.server.kit import frames_in, latents, new_graph, path_of, toy_job


@pytest.fixture(scope="module")
def odd_job(server, comfy_base):
    """3 heads, 5 layers and 3 x 5 tokens in a latent."""
    random_models.save(
        random_models.wan(heads=3, layers=5), server.base / "models" / "diffusion_models" / "odd.safetensors"
    )

    def make(length, **more):
        graph = new_graph(server)
        clip = graph.add("TestClip", width=4096, masked=False)
        inputs = {side: graph.add("CLIPTextEncode", clip=clip, text=side) for side in ("positive", "negative")}
        inputs["model"] = graph.add("UNETLoader", unet_name="odd.safetensors")
        inputs["latent_image"] = graph.add("EmptyHunyuanLatentVideo", width=80, height=48, length=4 * length - 3)
        return graph, inputs | {"seed": 5, "steps": 4, "scheduler": "simple", **more}

    return make


def errors(server, graph, expected, *others):
    saved = [graph.add("SaveLatent", samples=samples) for samples in (expected, *others)]
    outcome = submit(server, graph)
    expected, *others = (latents(server, outcome, node) for node in saved)
    return [error(other, expected) for other in others]


@pytest.mark.parametrize("cfg", [1.0, 5.0])
@pytest.mark.parametrize("sampler", ["euler", "uni_pc"])
@pytest.mark.parametrize("stages", [1, 2])
def test_one_block_equals_ksampler(server, odd_job, stages, sampler, cfg):
    graph, inputs = odd_job(7, sampler_name=sampler, cfg=cfg)
    pool = graph.add("SparSPPool", devices="cpu,cpu", stages=stages)
    pooled = inputs | {"model": graph.add("SparSPModel", model=inputs["model"], pool=pool)}
    results = (
        graph.add("KSampler", **inputs),
        graph.add("KSampler", **pooled),
        graph.add("SparSPSampler", **inputs, pool=pool),
    )
    assert max(errors(server, graph, *results)) < 1e-4


@pytest.mark.parametrize("length", [14, 15])
@pytest.mark.parametrize("sampler", ["euler", "dpmpp_2m"])
@pytest.mark.parametrize("lead_in", [False, pytest.param(True, marks=pytest.mark.newer)])
def test_blend_equals_stock_static_context_windows(server, odd_job, lead_in, sampler, length):
    graph, inputs = odd_job(length, sampler_name=sampler, cfg=3.0)
    windows = {
        "context_length": 6,
        "context_overlap": 2,
        "context_schedule": "standard_static",
        "fuse_method": "pyramid",
        "dim": 2,
    }
    windowed = graph.add(
        "ContextWindowsManual", model=inputs["model"], **windows, causal_window_fix=lead_in, freenoise=False
    )
    blocks = graph.add(
        "SparSPBlocks",
        context_mode="blend",
        block_latents=4,
        context_latents=2,
        noise_mode="independent",
        lead_in=lead_in,
    )
    ours = graph.add(
        "SparSPSampler", **inputs, blocks=blocks, pool=graph.add("SparSPPool", devices="cpu,cpu", stages=2)
    )
    assert errors(server, graph, graph.add("KSampler", **inputs | {"model": windowed}), ours)[0] < 1e-4


def test_blocks_stream_early_and_make_up_the_saved_video(server):
    graph = toy_job(server, seconds=19.25, pause=0.1)
    copy = graph.add("SaveVideo", video=graph.sampler[1], filename_prefix="copy")
    outcome = submit(server, graph)
    blocks, kinds = outcome.of_kind("sparsp.block"), [kind for _, kind, _ in outcome.events]
    assert [block["index"] for block in blocks] == list(range(19))
    assert [block["first_frame"] for block in blocks] == [sum(b["frames"] for b in blocks[:i]) for i in range(19)]
    assert {(block["node"], block["batch"]) for block in blocks} == {(graph.sampler.node, 0)}
    for block in blocks:
        assert (
            frames_in(io.BytesIO(server.request(f"/view?{urllib.parse.urlencode(block['file'])}"))) == block["frames"]
        )
    before_first = [data for _, kind, data in outcome.events[: kinds.index("sparsp.block")] if kind == "progress"]
    assert before_first[-1]["value"] < before_first[-1]["max"] / 2
    assert outcome.of_kind("progress")[-1]["value"] == before_first[-1]["max"]
    videos = [path_of(server, outcome.outputs[node.node]["images"][0]) for node in (graph.sampler, copy)]
    assert packets(videos[1]) == packets(videos[0])  # so Save Video never held the frames
    for video in videos:
        assert frames_in(video) == 309 == sum(block["frames"] for block in blocks)
        with av.open(str(video)) as file:
            assert file.streams.video[0].average_rate == 16
            assert json.loads(file.metadata["prompt"]).keys() == graph.nodes.keys()
    report = outcome.report
    assert {"seconds", "settings", "layout", "workers", "traffic", "resumed_blocks"} <= report.keys()
    assert all(worker["compute_s"] > 0 < worker["peak_bytes"] for worker in report["workers"])
    assert submit(server, graph).of_kind("sparsp.block") == []


def test_a_trace_has_each_workers_time(server):
    graph = toy_job(server, seconds=3)
    next(node for node in graph.nodes.values() if node["class_type"] == "SparSPPool")["inputs"] |= {
        "trace": True,
        "stages": 1,
    }
    report = submit(server, graph).report
    events = json.loads(Path(report["trace"]).read_text())["traceEvents"]
    for track, worker in enumerate(report["workers"], 1):
        for state in ("compute", "transfer"):
            traced = sum(event["dur"] for event in events if (event["tid"], event["name"]) == (track, state))
            assert traced / 1e6 == pytest.approx(worker[f"{state}_s"], abs=0.01)


def test_a_node_wired_to_a_video_that_was_not_made_is_blocked_with_the_reason(server):
    graph = toy_job(server, seconds=1, vae=None)
    graph.add("SaveVideo", video=graph.sampler[1])
    with pytest.raises(ServerError, match="No vae is connected"):
        submit(server, graph)


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("SparSPPool", {"devices": "0,7"}, r"devices names cuda:., which does not exist.*Set devices to auto"),
        ("SparSPBlocks", {"context_latents": 5}, r"context_latents is 5, longer than block_latents \(4\). Set it to 4"),
        ("UNETLoader", {"unet_name": "humo.safetensors"}, r"model is a WAN21_HuMo.*no long video.*SparSP Model"),
        ("SparSPWanLongVideo", {"seconds": 99999}, "length in latents.*over the limit"),
    ],
)
def test_a_mistake_is_named_before_any_weights_move(server, comfy_base, kind, inputs, message):
    if kind == "UNETLoader":
        humo, _ = random_models.wan_variant("humo", heads=1, layers=1)
        random_models.save(humo, server.base / "models" / "diffusion_models" / inputs["unet_name"])
    graph, said = toy_job(server, seed=77), []
    next(node for node in graph.nodes.values() if node["class_type"] == kind)["inputs"] |= inputs
    with pytest.raises(ServerError, match=message):
        submit(server, graph, lambda kind, _: said.append(kind))
    assert "sparsp.status" not in said


def test_a_packs_patch_reaches_the_workers_and_its_cost_is_told_by_its_title(server):
    graph = toy_job(server, seconds=1, seed=78)
    inputs = graph.nodes[graph.sampler.node]["inputs"]
    mixer = graph.add("TestMixTokens", model=graph.add("UNETLoader", unet_name="sparsp_toy_wan.safetensors"))
    graph.nodes[mixer.node]["_meta"], inputs["model"] = {"title": "My mixer"}, [mixer.node, 0]
    assert any(note.startswith('"My mixer" works across') for note in submit(server, graph).report["notes"])


def test_the_interface_is_as_released(server):
    """Saved workflows store widgets by position, so this file may only gain lines at a node's end."""
    lines = []
    for name, info in sorted(server.request("/object_info").items()):
        if name.startswith("SparSP"):
            lines.append(f"{name} -> {' '.join(info['output'])}{' (output node)' * info['output_node']}")
            assert (Path(__file__).parents[2] / "web" / "docs" / f"{name}.md").is_file()
            for entry in inputs_of(info):
                assert entry.options["tooltip"]
                choices = (
                    [] if entry.name in ("sampler_name", "scheduler", "take") else entry.options.get("options", [])
                )
                parts = [
                    entry.name,
                    entry.kind,
                    *[repr(entry.default)] * (entry.is_widget and entry.name != "take"),
                    *choices,
                ]
                lines.append(f"  {' '.join(parts)}{' (optional)' * (entry.name in info['input'].get('optional', {}))}")
    assert lines == Path(__file__).with_name("interface.txt").read_text().splitlines()
