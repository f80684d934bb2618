import json
import time
from pathlib import Path

import av
import psutil
import safetensors.torch

from testkit.comfyui import ROOT
from testkit.graph import Graph
from testkit.server import Server, link
from tests import forks


def link_nodes(base):
    link(base / "custom_nodes" / "for_tests", Path(__file__).with_name("pack"))


def start(host, base, forked=False, **options):
    link_nodes(base)
    return Server(host, base, environment={"OMP_NUM_THREADS": "1", "FORK_WORKERS": "1" * forked}, **options)


def new_graph(server):
    return Graph(server.request("/object_info"))


def toy_job(server, seconds=12, pause=0.0, **changes):
    """The toy in blocks of four latents. The graph's `sampler` is its last node but one."""
    graph = new_graph(server)
    model = graph.add("UNETLoader", unet_name="sparsp_toy_wan.safetensors")
    vae, prompt = graph.add("VAELoader", vae_name="sparsp_toy_vae.safetensors"), graph.add("SparSPToyPrompt")
    made = graph.add(
        "SparSPWanLongVideo", positive=prompt, negative=prompt[1], vae=vae, width=64, height=64, seconds=seconds
    )
    inputs = {
        "model": graph.add("TestSlow", model=model, seconds=pause),
        "positive": made,
        "negative": made[1],
        "latent_image": made[2],
    }
    inputs |= {"vae": vae, "pool": graph.add("SparSPPool", devices="cpu,cpu"), "steps": 4, "cfg": 1.0}
    inputs |= {"blocks": graph.add("SparSPBlocks", context_mode="blend", block_latents=4, context_latents=2)}
    graph.sampler = graph.add("SparSPSampler", **inputs | changes)
    graph.saved = graph.add("SaveLatent", samples=graph.sampler)
    return graph


def path_of(server, file):
    return server.base / file["type"] / file["subfolder"] / file["filename"]


def latents(server, outcome, node):
    return safetensors.torch.load_file(path_of(server, outcome.outputs[node.node]["latents"][0]))["latent_tensor"]


def frames_in(source):
    with av.open(source if hasattr(source, "read") else str(source)) as file:
        return sum(1 for _ in file.decode(video=0))


def replica(name):
    return json.loads((ROOT / "workflows" / "api" / f"{name}.json").read_text())


def workers_of(server):
    return forks.workers_of(server.process.pid)


def eventually(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.1)
    return holds()


def outputs_of(server, answer):
    """Waits for the prompt that ComfyUI gave this answer for."""
    assert not answer["node_errors"]
    (past,) = eventually(lambda: server.request(f"/history/{answer['prompt_id']}"), 300).values()
    assert past["status"]["status_str"] == "success", past["status"]["messages"][-1]
    return past["outputs"]


def gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return eventually(lambda: not any(map(alive, processes)))
