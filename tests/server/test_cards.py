"""Whole jobs through a real ComfyUI on a simulated RTX 4090 beside an RTX 3060, in the half precision that it picks."""

import copy
import dataclasses

import pytest
import torch

from sparsp_core.video import mp4
from sparsp_core.video.frames import bt709_planes
from testkit import experts
from testkit.submit import submit
from testkit.template_job import Template, scale_down, serve
from tests.host.kit import error
from tests.server import kit
from tests.server.test_workflows import shrink
from tests.simulated_card import machine

pytestmark = pytest.mark.simulated
JOB = Template(size=experts.QUICK, devices="0,1", steps=2)
ROUNDING, IN_BF16 = 2e-3, 8e-3  # the second is the distance from one number to the next


@pytest.fixture(autouse=True)
def cards(machine_with):
    return machine_with("4090", "3060").cards


@pytest.fixture(scope="module")
def server(comfy_base, tmp_path_factory):
    experts.write(models := tmp_path_factory.mktemp("experts"), JOB.size)
    kit.link_nodes(base := tmp_path_factory.mktemp("cards"))
    with serve(base, models, machine.current().fit("4090", "3060"), half=True, FORK_WORKERS="1") as running:
        yield running


def run(server, graph, watch=None, **outputs):
    """The outcome, and the tensor of each named output, which is a link."""
    nodes = dict(getattr(graph, "nodes", graph))
    for name, link in outputs.items():
        nodes[name] = {"class_type": "TestSaveTensor", "inputs": {"value": link, "name": name}}
    outcome = submit(server, nodes, watch)
    return outcome, *(torch.load(server.base / "output" / name) for name in outputs)


def sampled(server, graph, watch=None):
    return run(server, graph, watch, latent=[str(len(graph.nodes) - 1), 0])


def saved_against(server, outcome, frames):
    """How far the saved file's luma is from these frames'. Its chroma is too coarse for a random VAE's noise."""
    (file,) = (file for output in outcome.outputs.values() for file in output.get("images", ()))
    planes = torch.stack([torch.from_numpy(frame) for frame in mp4.read_planes(kit.path_of(server, file))])
    luma = frames[0, ..., 0].numel()
    return error(planes[:, :luma].float(), bt709_planes(frames.float())[:, :luma])


@pytest.mark.parametrize("gigabytes", [None, (12, 8)], ids=["weights that fit", "weights that do not"])
def test_the_wan_template_with_sparsp_model_equals_stock(server, cards, gigabytes):
    job = dataclasses.replace(JOB, seed=bool(gigabytes))
    _, expected = sampled(server, dataclasses.replace(job, devices=None).by_stock_samplers(server))
    for card, size in zip(cards, gigabytes or (), strict=False):
        scale_down(card, size)
    outcome, latents = sampled(server, job.by_stock_samplers(server))
    assert error(latents, expected) < ROUNDING
    assert not outcome.report["notes"]
    assert outcome.report["settings"]["dtype"] in ("float16", "bfloat16")
    streamed = [worker["fetched_bytes"] > worker["weight_bytes"] for worker in outcome.report["workers"]]
    assert len(streamed) == 2
    assert any(streamed) == bool(gigabytes)


def test_a_streamed_video_outlives_a_killed_worker(server):
    def toy(devices):
        graph = kit.toy_job(server, seconds=4, pause=0.05, crf=1)
        (pool,) = (node for node in graph.nodes.values() if node["class_type"] == "SparSPPool")
        pool["inputs"]["devices"] = devices
        return graph, graph.add(
            "VAEDecode", samples=graph.sampler, vae=graph.nodes[graph.sampler.node]["inputs"]["vae"]
        )

    def kill(kind, data):
        if kind == "sparsp.block" and not killed:
            killed.append(kit.workers_of(server)[-1])
            killed[0].kill()

    killed, (graph, frames) = [], toy("0,1")
    outcome, latents, decoded = run(server, graph, kill, latent=[graph.sampler.node, 0], frames=[frames.node, 0])
    assert kit.gone(killed)
    assert any("died" in note for note in outcome.report["notes"])
    assert len(outcome.of_kind("sparsp.block")) > 2
    assert saved_against(server, outcome, decoded) < 0.01
    assert error(latents, run(server, toy("0")[0], latent=[graph.sampler.node, 0])[1]) < ROUNDING


def shrunk(server, name):
    graph = kit.replica(name)
    for node in graph.values():
        shrink(node, name, server.base / "models")
        node["inputs"] |= {key: value for key, value in (("devices", "0,1"), ("crf", 1)) if key in node["inputs"]}
    return graph, {node["class_type"]: key for key, node in graph.items()}


@pytest.mark.newer
@pytest.mark.parametrize("name", ["ltx2_with_audio", "minimax_h3"])
def test_a_clip_with_sound_equals_stock(server, name):
    graph, keys = shrunk(server, name)
    outputs = {"latent": [keys["SamplerCustomAdvanced"], 0], "frames": [keys["SparSPVAEDecode"], 0]}
    outcome, *got = run(server, graph, **outputs)
    last = {status["node"]: status for status in outcome.of_kind("sparsp.status")}
    assert len(last[keys["SamplerCustomAdvanced"]]["workers"]) == 2
    assert last[keys["SparSPVAEDecode"]]["text"].startswith("Done")
    model, decode = graph.pop(keys["SparSPModel"]), graph[keys["SparSPVAEDecode"]]
    graph[keys.get("CFGGuider") or keys["BasicGuider"]]["inputs"]["model"] = model["inputs"]["model"]
    decode["class_type"], _ = "VAEDecode", decode["inputs"].pop("pool")
    assert max(map(error, got, run(server, graph, **outputs)[1:])) < IN_BF16


@pytest.mark.newer
@pytest.mark.parametrize("name", ["ltx2_one_minute", "minimax_h3_one_minute"])
def test_a_long_video_with_sound_is_decoded_on_the_pool_as_stock_decodes_it(server, name):
    graph, keys = shrunk(server, name)
    for node in graph.values():
        node["inputs"] |= {
            key: n for key, n in (("value", 593), ("length", 379)) if type(node["inputs"].get(key)) is int
        }
        node["inputs"] |= {"height": 128} if "height" in node["inputs"] else {}
    sampler = keys.get("SparSPSampler") or keys["SparSPSamplerCustom"]
    graph["picture"] = {"class_type": "LTXVSeparateAVLatent", "inputs": {"av_latent": [sampler, 0]}}
    inputs = {"samples": ["picture", 0], "vae": graph[sampler]["inputs"]["vae"]}
    graph["decode"] = {"class_type": "VAEDecode", "inputs": inputs}
    outcome, latents, frames = run(server, graph, latent=[sampler, 0], frames=["decode", 0])
    assert outcome.report["layout"]["decoders"]
    assert len(outcome.report["workers"]) == 2
    assert len(outcome.of_kind("sparsp.block")) > 1
    assert saved_against(server, outcome, frames) < 0.01
    alone = copy.deepcopy(graph)
    alone[keys["SparSPPool"]]["inputs"]["devices"] = "0"
    assert error(latents, run(server, alone, latent=[sampler, 0])[1]) < IN_BF16
