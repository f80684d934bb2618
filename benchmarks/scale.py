"""The toy on two workers: long videos, many jobs in a row, a soak of cancels and kills, and faults in prompts."""

import argparse
import contextlib
import functools
import gc
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.common import Results, timed
from testkit import in_process
from testkit.in_process import node
from testkit.measures import peak_during


class Toy:
    def __init__(self) -> None:
        positive, negative = node("SparSPToyPrompt")
        self.inputs = {
            "model": node("UNETLoader", unet_name="sparsp_toy_wan.safetensors"),
            "positive": positive,
            "negative": negative,
        }
        self.inputs |= {"vae": node("VAELoader", vae_name="sparsp_toy_vae.safetensors"), "steps": 4, "cfg": 1.0}

    def run(
        self, latents: int, cells: int = 8, stages: int = 2, **changes: Any
    ) -> tuple[torch.Tensor, Any, dict[str, Any]]:
        pool, empty = node("SparSPPool", devices="cpu,cpu", stages=stages), torch.zeros(1, 16, latents, cells, cells)
        latent, video, report = node(
            "SparSPSampler", **self.inputs | changes, latent_image={"samples": empty}, pool=pool
        )
        return latent["samples"], video, json.loads(report)


def _processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children()]


def length(toy: Toy, results: Results) -> None:
    toy.run(60, 4)
    processes = _processes()
    for latents in (257, 2570):
        peak, (_, _, report) = peak_during(
            functools.partial(toy.run, latents, 4), lambda: sum(process.memory_info().rss for process in processes), 0.1
        )
        per_block = round(report["seconds"] / report["blocks"], 3)
        results.add(
            f"{latents} latents",
            seconds_per_block=per_block,
            peak_megabytes=round(peak / 1e6),
            latent_megabytes=latents * 1024 / 1e6,
        )


def leaks(toy: Toy, results: Results) -> None:
    def held() -> dict[str, float]:
        gc.collect()
        time.sleep(0.3)
        return {
            "megabytes": sum(process.memory_info().rss for process in _processes()) / 1e6,
            "threads": sum(process.num_threads() for process in _processes()),
            "files": sum(len(list(Path(f"/proc/{process.pid}/fd").glob("*"))) for process in _processes()),
        }

    for seed in range(5):
        toy.run(30, 4, seed=seed)
    before = held()
    for seed in range(50):
        toy.run(30, 4, seed=seed)
    results.add("growth over 50 jobs", **{name: round(value - before[name], 1) for name, value in held().items()})


def soak(toy: Toy, results: Results) -> None:
    import comfy.model_management as memory

    dice = random.Random(0)
    modes = [
        node("SparSPBlocks", context_mode=mode, block_latents=3, context_latents=2)
        for mode in ("blend", "paper", "chain")
    ]
    jobs = [
        {"blocks": blocks, "sampler_name": sampler} for blocks in modes for sampler in ("uni_pc", "euler_ancestral")
    ]
    expected = [toy.run(14, 2, **job) for job in jobs]
    usual = timed(lambda: toy.run(14, 2, **jobs[0]))
    counts, slowest_cancel, faults = dict.fromkeys(("finished", "cancelled", "restarted", "wrong"), 0), 0.0, [0.0]

    def fault(kill: int | None) -> None:
        faults[0] = time.monotonic()
        with contextlib.suppress(psutil.Error, IndexError):
            memory.interrupt_current_processing() if kill is None else psutil.Process().children()[kill].kill()

    for _ in range(200):
        index, kill = dice.randrange(len(jobs)), dice.randrange(2) if dice.random() < 0.06 else None
        (timer := threading.Timer(dice.uniform(0, 1.5 * usual), fault, [kill])).start()
        try:
            latents, video, report = toy.run(14, 2, dice.choice((1, 2)), **jobs[index])
        except memory.InterruptProcessingException:
            counts["cancelled"] += 1
            slowest_cancel = max(slowest_cancel, time.monotonic() - faults[0])
        else:
            frames, right_frames = (each.get_components().images for each in (video, expected[index][1]))
            right = (latents - expected[index][0]).norm() < 1e-4 * latents.norm() and frames.shape == right_frames.shape
            counts["finished"] += 1
            counts["restarted"] += any("started again" in note for note in report["notes"])
            counts["wrong"] += not (right and (frames - right_frames).abs().mean() < 0.02)
        timer.cancel()
        timer.join()
        memory.interrupt_current_processing(False)
        if kill is not None:
            toy.run(1, 2)  # a pool that is up again, so that the next fault meets a running job
    results.add("soak of 200 runs", **counts, slowest_cancel_seconds=round(slowest_cancel, 2))


def prompts(*_: object) -> None:
    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-m", "benchmarks.prompt_faults"]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    parts: dict[str, Callable[[Toy, Results], None]] = {part.__name__: part for part in (length, leaks, soak, prompts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=parts, default=list(parts))
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as base:
        in_process.start(Path(base))
        the_toy = Toy()
        for row in rows:
            parts[row](the_toy, Results("scale"))
