"""How much of a slow link stays exposed, for one unguided clip with an attention override on two ranks.

The link is slowed until moving one hidden state each way takes 0.8 of a rank's compute time in a layer.
"""

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.common import Results, interleaved, speed_up
from sparsp_core.planner import cost
from testkit import in_process, random_models
from testkit.comfyui import ROOT
from testkit.in_process import node
from testkit.machines import Served, listing
from testkit.slow_link import Throttle

HEADS, LAYERS, STEPS, LATENTS, CELLS = 8, 12, 1, 8, 32
SHARE = 0.8
POOLS = {
    "shared": ("cpu,cpu", "shared"),
    "distributed": ("cpu,cpu", "distributed"),
    "another machine": ("cpu,attic:0", "distributed"),
    "another machine, TLS": ("cpu,attic:0", "shared"),
}


@contextlib.contextmanager
def link_of(rate: float | None) -> Iterator[None]:
    from sparsp_core.engine import pools

    (handle,) = pools.warm_pools()
    slow = [{"link_bytes": rate, "copies_compete": False}] * 2 if rate else handle.started.links
    handle.pool.call(handle.pool.everyone, Throttle(rate))
    with mock.patch.object(handle.started, "links", slow):
        yield


def compare(model: Any, devices: str, transport: str, repeats: int) -> dict[str, Any]:
    from sparsp_core.ui import progress

    pooled = node("SparSPModel", model=model, pool=node("SparSPPool", devices=devices, stages=1, transport=transport))
    prompt, latent = [[torch.randn(1, 24, 4096), {}]], {"samples": torch.zeros(1, 16, LATENTS, CELLS, CELLS)}
    reports: dict[str, Any] = {}

    def sample() -> Any:
        node("KSampler", model=pooled, positive=prompt, negative=prompt, latent_image=latent, steps=STEPS, cfg=1.0)
        return progress.runs[""].state["report"]

    def run(name: str, rate: float | None, micro_batches: bool = True) -> float:
        chosen = cost.best_micro_batching if micro_batches else lambda *_: None
        with link_of(rate), mock.patch.object(cost, "best_micro_batching", chosen):
            reports[name] = sample()
        return reports[name]["sampling_seconds"]

    sample()  # which starts the workers, and validates the override
    layer = max(worker["compute_s"] for worker in sample()["workers"]) / (LAYERS * STEPS)
    rate = LATENTS * (CELLS // 2) ** 2 * 128 * HEADS * 4 / (SHARE * layer)
    ways = {"free": (None, True), "slow": (rate, True), "slow, in one batch": (rate, False)}
    seconds = interleaved({name: functools.partial(run, name, *way) for name, way in ways.items()}, repeats)
    return {
        **{name: speed_up(seconds[name], seconds["free"]) for name in ways if name != "free"},
        "micro_batches": {name: report["layout"]["micro_batches"] for name, report in reports.items()},
        "link_bytes": round(rate),
        "compute_s": {name: report["workers"][0]["compute_s"] for name, report in reports.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=POOLS, default=list(POOLS))
    parser.add_argument("--repeats", type=int, default=5)
    args, results = parser.parse_args(), Results("hiding")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        in_process.start(base := Path(folder))
        in_process.load(ROOT / "testkit" / "pack")  # which also gives the workers a link that can be slowed
        weights = random_models.wan(HEADS, LAYERS, ffn_dim=1024)
        random_models.save(weights, base / "models" / "diffusion_models" / "wide.safetensors")
        model = node("BenchAttention", model=node("UNETLoader", unet_name="wide.safetensors"))
        attic = stack.enter_context(contextlib.closing(Served(base / "attic", OMP_NUM_THREADS="1")))
        stack.enter_context(listing(base / "machines.json", {"attic": attic.entry}))
        for name in args.rows:
            torch.set_num_threads(1 if "attic" in POOLS[name][0] else 2)  # this machine's workers divide them
            results.add(name, **compare(model, *POOLS[name], args.repeats))


if __name__ == "__main__":
    main()
