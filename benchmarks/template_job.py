"""The Wan 2.2 I2V template on a real server: as it is, with SparSP Model added, and through SparSP Sampler."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import emulation, experts
from scripts.comfyui import ComfyUI
from scripts.graph import Graph, Output
from scripts.server import Server, link


def serve(base: Path, models: Path, cards: Sequence[emulation.Card] = ()) -> Server:
    """On this machine's GPUs, or on emulated `cards`, which can be described anew in base/cards.json."""
    pack = Path(__file__).parent / ("emulation/pack" if cards else "pack")
    link(base / "custom_nodes" / "benchmarks", pack)
    link(base / "models", models)
    host, flags = ComfyUI(Path(os.environ["COMFYUI_DIR"]), Path(sys.executable)), ["--disable-api-nodes"]
    if not cards:
        return Server(host, base, flags=flags, environment={"OMP_NUM_THREADS": str(os.cpu_count())})
    emulation.describe(base / "cards.json", cards)
    environment = {emulation.VARIABLE: str(base / "cards.json"), "OMP_NUM_THREADS": "1"}
    return Server(host, base, flags=[*flags, "--cpu"], environment=environment)


@dataclass(frozen=True, kw_only=True)
class Template:
    """Without `devices` it is stock. Each graph's last node saves the latent."""

    size: experts.Size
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
