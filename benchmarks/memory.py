"""RAM and start-up time with random weights in the shape of Wan 1.3B, and a worker's activations. Linux only."""

import dataclasses
import functools
import tempfile
from pathlib import Path

import psutil
import torch

from benchmarks.common import Results
from benchmarks.jobs import Job, serve
from benchmarks.speed import stand_ins
from testkit import random_models
from testkit.measures import peak_during
from testkit.server import Server

_EAGER_FREE = {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that a process's size follows what it holds


def _total(server: Server) -> float:
    """The proportional set size of the server and its workers."""
    host = psutil.Process(server.process.pid)
    rollups = [Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in (host, *host.children())]
    return sum(1024 * int(text.partition("\nPss:")[2].split()[0]) for text in rollups)


def ram(scratch: Path, results: Results) -> None:
    weights = random_models.wan(12, 30, dtype=torch.float16, ffn_dim=8960)
    size = sum(tensor.nbytes for tensor in weights.values())
    random_models.save(weights, scratch / "models" / "diffusion_models" / "large.safetensors")
    random_models.save(random_models.lora(weights, 0), scratch / "models" / "loras" / "large.safetensors")
    del weights
    large = Job(
        model="large.safetensors", lora="large.safetensors", width=32, height=32, text_tokens=8, frames=5, steps=1
    )
    with serve(scratch / "ram", scratch / "models", ["--cpu", "--fp16-unet"], **_EAGER_FREE) as server:
        small = dataclasses.replace(large, model="half.safetensors", lora=None)
        empty = _total(server)
        large.load(server)
        host = _total(server) - empty
        for ranks in (1, 2, 4):
            devices = ",".join(["cpu"] * ranks)
            cold = small.ours(server, devices, 1).seconds
            large.load(server)
            before = _total(server)
            peak, _ = peak_during(functools.partial(large.ours, server, devices, 1), lambda: _total(server), 0.25)
            results.add(
                f"{ranks} rank(s)",
                copies_added=round((peak - before) / size, 2),
                fixed_gigabytes_per_worker=round((before - empty - host) / ranks / 1e9, 2),
                total_gigabytes=round(peak / 1e9, 1),
                start_seconds=round(cold, 1),
            )


def activations(scratch: Path, job: Job, results: Results) -> None:
    with serve(scratch / "activations", scratch / "models", **_EAGER_FREE) as server:
        handle, host = dataclasses.replace(job, frames=5), psutil.Process(server.process.pid)
        handle.stock(server)
        idle = host.memory_info().rss
        stock = peak_during(lambda: job.stock(server), lambda: host.memory_info().rss, 0.002)[0] - idle
        handle.ours(server, "cpu,cpu", 2)
        idles = {worker: worker.memory_info().rss for worker in host.children()}

        def growth() -> float:
            return max(worker.memory_info().rss - before for worker, before in idles.items())

        ours, _ = peak_during(lambda: job.ours(server, "cpu,cpu", 2), growth, 0.002)
    results.add(
        "activations, 2 stages, 1,025 frames", over_stock=round(ours / stock, 2), stock_megabytes=round(stock / 1e6)
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _, usual, _ = stand_ins(Path(folder, "models"))
        activations(Path(folder), dataclasses.replace(usual, frames=1025, steps=1, vae=None), Results("memory"))
        ram(Path(folder), Results("memory"))
