"""Long LTX-2 and MiniMax H3 on two workers against one, and at ten times the length. It needs ComfyUI 0.33 or newer."""

import argparse
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.common import Results, interleaved, speed_up, times_of_workers
from testkit import in_process, random_models, random_vaes
from testkit.in_process import node
from testkit.measures import peak_during

_WINDOWS = {"LTX-2": (8, 4), "MiniMax H3": (10, 7)}  # a block's latents, and its context's


def _job(base: Path, name: str, layers: int, blocks: int, side: int) -> dict[str, Any]:
    """`side` is in tokens."""
    from comfy.nested_tensor import NestedTensor

    block, context = _WINDOWS[name]
    latents, file = blocks * block + context, f"{name} {layers}.safetensors"
    if name == "LTX-2":
        weights, config = random_models.ltx(audio=True, layers=layers)
        parts = torch.zeros(1, 128, latents, side, side), torch.zeros(1, 8, 8 * latents - 7, 16)
    else:
        weights, config = random_models.minimax(2, layers), None
        frames = latents // 5 * 17 + 5
        parts = torch.zeros(1, 24, latents, 2 * side, 2 * side), torch.zeros(1, 32, 2, round(frames * 40 / 24))
    if not (path := base / "models" / "diffusion_models" / file).exists():
        random_models.save(weights, path, config)
    prompt = [[torch.randn(1, 24, 64), {}]]
    inputs = {"model": node("UNETLoader", unet_name=file), "latent_image": {"samples": NestedTensor(parts)}}
    inputs["blocks"] = node("SparSPBlocks", block_latents=block, context_latents=context)
    return inputs | {"positive": prompt, "negative": prompt, "steps": 2, "cfg": 1.0, "scheduler": "simple"}


def _report(inputs: dict[str, Any], devices: str) -> dict[str, Any]:
    return json.loads(node("SparSPSampler", **inputs, pool=node("SparSPPool", devices=devices))[2])


def speed(base: Path, name: str, results: Results) -> None:
    """Changing the number of workers starts a new pool, so each run follows a short one that loads it."""
    inputs = _job(base, name, 8, 6 if name == "LTX-2" else 2, 14 if name == "LTX-2" else 12) | {"steps": 4}
    short = inputs | {"latent_image": _job(base, name, 8, 1, 2)["latent_image"], "steps": 1}

    reports = {}

    def run(devices: str) -> float:
        _report(short, devices)
        reports[devices] = _report(inputs, devices)
        return float(reports[devices]["sampling_seconds"])

    seconds = interleaved({devices: functools.partial(run, devices) for devices in ("cpu", "cpu,cpu")}, 3)
    workers = {devices: times_of_workers(report) for devices, report in reports.items()}
    results.add(name, two_workers=speed_up(seconds["cpu"], seconds["cpu,cpu"]), seconds=seconds, workers=workers)


def length(base: Path, name: str, results: Results) -> None:
    kind = "ltx2" if name == "LTX-2" else "minimax"
    picture = random_vaes.make("ltx", 8) if kind == "ltx2" else random_vaes.make(kind, 64, num_layers=1)
    vaes = {"vae": picture, "audio_vae": random_vaes.for_sound(kind)}
    _report(_job(base, name, 2, 2, 2) | vaes, "cpu,cpu")
    processes = [psutil.Process(), *psutil.Process().children()]
    for blocks in (5, 50):
        run = functools.partial(_report, _job(base, name, 2, blocks, 2) | vaes, "cpu,cpu")
        peak, report = peak_during(run, lambda: sum(process.memory_info().rss for process in processes), 0.1)
        per_block = round(report["sampling_seconds"] / report["blocks"], 3)
        results.add(f"{name}, {blocks} blocks", seconds_per_block=per_block, peak_megabytes=round(peak / 1e6))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, length)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--families", nargs="+", choices=_WINDOWS, default=list(_WINDOWS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        in_process.start(Path(folder))
        for row in args.rows:
            for family in args.families:
                parts[row](Path(folder), family, Results("with_sound"))
