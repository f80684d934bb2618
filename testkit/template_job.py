"""The Wan 2.2 I2V template on a real server: as it is, with SparSP Model added, and through SparSP Sampler."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparsp_core.diagnostics.experts import Size
from testkit import experts
from testkit.comfyui import ComfyUI
from testkit.graph import Graph, Output
from testkit.server import Server, link
from tests.simulated_card.machine import Card, Machine

# The scaled job is 400 times smaller than the real one: Wan 14B is 20 times narrower, and a clip has a fortieth of its
# tokens in values of twice the size.
GIGABYTE = (1 << 30) // 400
_UNSCALED_BYTES = (1024 + 400) << 20  # what a plan leaves free for workspaces, and ComfyUI's reserve
_CONTEXTS_AND_RESERVE = 1.6  # gigabytes: ComfyUI's context and the worker's, and ComfyUI's reserve


def scale_down(card: Card, gigabytes: float, unseen: float | None = None) -> None:
    """Make a simulated card look this large to a plan for the scaled job.

    With `unseen`, it has no more than that either, less so many gigabytes. Workers must then have started already.
    """
    card.total_bytes = _UNSCALED_BYTES + int((gigabytes - _CONTEXTS_AND_RESERVE - 1) * GIGABYTE)
    card.unseen_bytes = 0 if unseen is None else _UNSCALED_BYTES + int((unseen - 1) * GIGABYTE)


def serve(base: Path, models: Path, simulated: Machine | None = None, half: bool = False, **variables: str) -> Server:
    """On this machine's GPUs, or on simulated cards, which keep to fp32 unless `half` is set."""
    link(base / "custom_nodes" / "benchmarks", Path(__file__).with_name("pack"))
    link(base / "models", models)
    host, flags = ComfyUI(Path(os.environ["COMFYUI_DIR"]), Path(sys.executable)), ["--disable-api-nodes"]
    if not simulated:
        return Server(host, base, flags=flags, environment={"OMP_NUM_THREADS": str(os.cpu_count())})
    if "--disable-dynamic-vram" in (host.folder / "comfy" / "cli_args.py").read_text():  # it needs a real driver
        flags.append("--disable-dynamic-vram")
    environment = simulated.environment() | {"OMP_NUM_THREADS": "1"} | variables
    return Server(host, base, flags=flags if half else [*flags, "--fp32-unet"], environment=environment)


@dataclass(frozen=True, kw_only=True)
class Template:
    """Without `devices` it is stock. Each graph's last node saves the latent."""

    size: Size
    devices: str | None = None
    seed: int = 0
    strength: float = 1.0
    steps: int = 4

    def _start(self, server: Server) -> tuple[Graph, list[Output], dict[str, Any], Output]:
        graph, size, models = Graph(server.request("/object_info")), self.size, []
        for name in experts.NAMES:
            model = graph.add("UNETLoader", unet_name=f"{name}.safetensors")
            lora = {"lora_name": f"{name}.safetensors", "strength_model": self.strength}
            models.append(
                graph.add("ModelSamplingSD3", model=graph.add("LoraLoaderModelOnly", model=model, **lora), shift=5)
            )
        vae = graph.add("VAELoader", vae_name="narrow.safetensors")
        positive, negative = (graph.add("BenchText", tokens=size.text_tokens, number=number) for number in (1, 2))
        picture = {"width": size.width, "height": size.height}
        image = graph.add("EmptyImage", **picture, color=0x4080C0)
        made = graph.add(
            "WanImageToVideo", positive=positive, negative=negative, vae=vae, start_image=image, **picture, length=81
        )
        inputs = {"positive": made, "negative": made[1], "latent_image": made[2], "steps": self.steps, "cfg": 1.0}
        return graph, models, inputs | {"sampler_name": "euler", "scheduler": "simple"}, vae

    def by_stock_samplers(self, server: Server) -> Graph:
        graph, models, inputs, _ = self._start(server)
        if self.devices:
            pool = graph.add("SparSPPool", devices=self.devices)
            models = [graph.add("SparSPModel", model=model, pool=pool) for model in models]
        inputs["noise_seed"], half = self.seed, self.steps // 2
        inputs["latent_image"] = graph.add(
            "KSamplerAdvanced", model=models[0], **inputs, end_at_step=half, return_with_leftover_noise="enable"
        )
        latent = graph.add("KSamplerAdvanced", model=models[1], **inputs, start_at_step=half, add_noise="disable")
        graph.add("SaveLatent", samples=latent)
        return graph

    def by_our_sampler(self, server: Server, streaming: bool = True) -> Graph:
        graph, (high, low), inputs, vae = self._start(server)
        inputs |= {"pool": graph.add("SparSPPool", devices=self.devices), "vae": vae if streaming else None}
        latent = graph.add("SparSPSampler", model=high, low_noise_model=low, seed=self.seed, **inputs)
        graph.add("SaveLatent", samples=latent)
        return graph
