"""The Wan 2.2 I2V template with SparSP Model against stock: a first run, the next seed and a new LoRA strength.

With a GPU it uses random weights of the real size, which take 30 GB of disk once, and fills each card until the given
number of gigabytes is free. Without one, it uses simulated cards.
"""

import argparse
import contextlib
import dataclasses
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
import safetensors.torch
import torch

from benchmarks.common import Results, timed
from sparsp_core.diagnostics.experts import REAL
from testkit import comfyui, experts, in_process
from testkit.server import Server
from testkit.submit import submit
from testkit.template_job import Template, scale_down, serve
from tests.simulated_card.machine import Machine

_FILL = """
import sys, torch
ballast = []
for card in range(torch.cuda.device_count()):
    spare = torch.cuda.mem_get_info(card)[0] - int(float(sys.argv[1]) * 2**30)
    ballast.append(torch.empty(max(0, spare), dtype=torch.uint8, device=f"cuda:{card}"))
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def _leaving_free(gigabytes: float) -> Iterator[None]:
    command = [sys.executable, "-c", _FILL, str(gigabytes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as filler:
        assert filler.stdout
        filler.stdout.readline()
        yield


def _run(server: Server, job: Template) -> tuple[float, torch.Tensor]:
    graph = job.by_stock_samplers(server)
    outcome = submit(server, graph)
    file = outcome.outputs[str(len(graph.nodes))]["latents"][0]
    path = server.base / file["type"] / file["subfolder"] / file["filename"]
    return outcome.seconds, safetensors.torch.load_file(path)["latent_tensor"]


def _row(server: Server, job: Template, repeats: int) -> tuple[dict[str, float], torch.Tensor]:
    """Its figures, and the latents of its latest warm run."""
    first, _ = _run(server, job)
    seeds, strengths = [], []
    for repeat in range(1, repeats + 1):
        job = dataclasses.replace(job, seed=repeat)
        seconds, latents = _run(server, job)
        seeds.append(seconds)
        job = dataclasses.replace(job, strength=1 - repeat / 20)
        strengths.append(_run(server, job)[0])
    host = psutil.Process(server.process.pid)
    memories = [process.memory_full_info() for process in (host, *host.children(recursive=True))]
    ram = sum(getattr(memory, "pss", memory.uss) for memory in memories)  # only Linux divides shared pages
    times = {"first_run": first, "next_seed": statistics.median(seeds), "new_strength": statistics.median(strengths)}
    return {name: round(value, 2) for name, value in (times | {"ram_gigabytes": ram / 1e9}).items()}, latents


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--free", type=float, nargs="+", default=[23, 16] if on_gpu else [16], help="gigabytes")
    parser.add_argument("--devices", nargs="+", default=["0", "auto" if on_gpu else "0,1"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    size, results = REAL if on_gpu else experts.SCALED, Results("template")
    importing = min(timed(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True)) for _ in range(2))
    results.add("import torch", seconds=round(importing, 2))
    with tempfile.TemporaryDirectory() as scratch:
        in_process.start(Path(scratch, "maker"))
        experts.write(models := comfyui.cache() / f"experts-{size.heads}", size)
        for free in options.free:
            with _leaving_free(free) if on_gpu else contextlib.nullcontext():
                simulated = None if on_gpu else Machine(Path(scratch, "cards")).fit("4090", "4090")
                for card in simulated.cards if simulated else ():
                    scale_down(card, free)
                for number, devices in enumerate([None, *options.devices]):
                    with serve(Path(scratch, f"{free}-{number}"), models, simulated) as server:
                        row, latents = _row(server, Template(size=size, devices=devices), options.repeats)
                    if devices is None:
                        stock, expected = row, latents
                    results.add(
                        f"{free:g} GB{'' if on_gpu else ', emulated'}: {devices or 'stock'}",
                        **row,
                        next_seed_over_stock=round(row["next_seed"] / stock["next_seed"], 2),
                        first_run_less_one_import_over_stock=round(
                            (row["first_run"] - importing * bool(devices)) / stock["first_run"], 2
                        ),
                        new_strength_over_next_seed=round(row["new_strength"] / row["next_seed"], 2),
                        error=float((latents - expected).norm() / expected.norm()),
                    )


if __name__ == "__main__":
    main()
