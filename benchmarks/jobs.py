"""The same video job as a stock workflow and as ours, on a real server."""

import itertools
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from testkit.comfyui import ROOT, ComfyUI
from testkit.graph import Graph, Output
from testkit.server import Server, link
from testkit.submit import Outcome, submit

WINDOW, OVERLAP = 21, 7
_seeds = itertools.count(time.time_ns())  # a new one for every run, so nothing comes from ComfyUI's cache


def serve(base: Path, models: Path, flags: Sequence[str] = ("--cpu",), **environment: str) -> Server:
    link(base / "custom_nodes" / "benchmarks", ROOT / "testkit" / "pack")
    link(base / "models", models)
    host = ComfyUI(Path(os.environ["COMFYUI_DIR"]), Path(sys.executable))
    return Server(host, base, flags=flags, environment=environment)


def free(server: Server) -> None:
    """End its workers."""
    server.free(lambda: not psutil.Process(server.process.pid).children())


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    width: int
    height: int
    text_tokens: int
    frames: int = 81
    cfg: float = 1.0
    steps: int = 4
    vae: str | None = None
    lora: str | None = None
    radial_dense_layers: int | None = None
    link_precision: str = "exact"
    patched: bool = False  # with an attention override and EasyCache, and on our side through SparSP Model

    def _start(self, server: Server) -> tuple[Graph, dict[str, Any], Output | None]:
        graph = Graph(server.request("/object_info"))
        model = graph.add("UNETLoader", unet_name=self.model)
        if self.patched:
            model = graph.add("EasyCache", model=graph.add("BenchAttention", model=model))
        inputs: dict[str, Any] = {
            "model": graph.add("LoraLoaderModelOnly", model=model, lora_name=self.lora) if self.lora else model,
            "positive": graph.add("BenchText", tokens=self.text_tokens, number=1),
            "negative": graph.add("BenchText", tokens=self.text_tokens, number=2),
            "latent_image": graph.add(
                "EmptyHunyuanLatentVideo", width=self.width, height=self.height, length=self.frames
            ),
        }
        inputs |= {"seed": next(_seeds), "steps": self.steps, "cfg": self.cfg, "scheduler": "simple"}
        return graph, inputs, graph.add("VAELoader", vae_name=self.vae) if self.vae else None

    def load(self, server: Server, link: float = 0) -> None:
        graph, inputs, _ = self._start(server)
        graph.add("BenchEnd", model=inputs["model"], link=link)
        submit(server, graph)

    def stock(self, server: Server) -> Outcome:
        graph, inputs, vae = self._start(server)
        if self.frames > 81:
            windows = {
                "context_length": WINDOW,
                "context_overlap": OVERLAP,
                "context_schedule": "standard_static",
                "dim": 2,
            }
            inputs["model"] = graph.add(
                "ContextWindowsManual",
                model=inputs["model"],
                **windows,
                fuse_method="pyramid",
                freenoise=False,
                causal_window_fix=False,
            )
        latent = graph.add("KSampler", **inputs)
        if vae:
            graph.add(
                "SaveVideo",
                video=graph.add("CreateVideo", images=graph.add("VAEDecode", samples=latent, vae=vae), fps=16),
            )
        else:
            graph.add("BenchEnd", latent=latent)
        return submit(server, graph)

    def film(self, server: Server, devices: str, lengths: Sequence[int]) -> Outcome:
        """Shots of these lengths after cuts. The first has this job's own."""
        (graph, inputs, vae), shots = self._start(server), None
        for length in lengths[1:]:
            latent = graph.add("EmptyHunyuanLatentVideo", width=self.width, height=self.height, length=length)
            shots = graph.add(
                "SparSPShot", positive=inputs["positive"], latent=latent, seed=next(_seeds), previous=shots
            )
        pool = graph.add("SparSPPool", devices=devices, idle_minutes=60)
        graph.add("SparSPSampler", **inputs, vae=vae, pool=pool, shots=shots)
        return submit(server, graph)

    def clips(self, servers: Sequence[Server], lengths: Sequence[int]) -> float:
        """Seconds for stock processes to share these clips perfectly. Each makes all of them, at the same time."""

        def every_clip(server: Server) -> float:
            return sum(replace(self, frames=length).stock(server).seconds for length in lengths)

        with ThreadPoolExecutor() as threads:
            return 1 / sum(1 / seconds for seconds in threads.map(every_clip, servers))

    def ours(self, server: Server, devices: str, stages: int = 0, watch: Any = None) -> Outcome:
        graph, inputs, vae = self._start(server)
        pool = graph.add(
            "SparSPPool", devices=devices, stages=stages, idle_minutes=60, link_precision=self.link_precision
        )
        if self.patched:
            inputs["model"] = graph.add("SparSPModel", model=inputs["model"], pool=pool)
            graph.add("BenchEnd", latent=graph.add("KSampler", **inputs))
            return submit(server, graph, watch)
        sizes = {
            "block_latents": WINDOW - OVERLAP,
            "context_latents": OVERLAP,
            "noise_mode": "independent",
            "lead_in": False,
        }
        inputs["blocks"] = graph.add("SparSPBlocks", context_mode="blend", **sizes)
        if self.radial_dense_layers is not None:
            inputs["attention"] = graph.add("SparSPAttention", dense_layers=self.radial_dense_layers)
        graph.add("SparSPSampler", **inputs, vae=vae, pool=pool)
        return submit(server, graph, watch)
