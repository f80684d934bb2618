"""SparSP VAE Decode on two workers against stock VAE Decode on one, and a worker's peak memory by their number."""

import argparse
import functools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.common import Results, interleaved, speed_up, spread, timed
from sparsp_core.planner import layout
from sparsp_core.pool.settings import PoolSettings
from testkit import in_process, random_vaes
from testkit.in_process import node
from tests.simulated_card.machine import Machine

# The width of a VAE, what else differs from the released one, and the latents' length, rows and columns.
Case = tuple[int, dict[str, Any], tuple[int, int, int]]
# The pictures have a portrait video's rows but few columns. PyTorch's CPU takes a slower convolution for a tensor with
# few rows and channels, and would otherwise take it for a band and not for the whole.
CASES: dict[str, Case] = {
    "wan21": (48, {}, (5, 104, 2)),
    "wan22": (48, {}, (3, 80, 2)),
    "ltx": (48, {"layers": 2}, (4, 40, 2)),
    "hunyuan": (32, {}, (4, 104, 2)),
    "hunyuan15": (24, {}, (3, 80, 1)),
    "minimax": (256, {"num_layers": 36}, (12, 16, 76)),
}
# Narrower, or the weights, which every band needs, would outweigh so small a picture.
MEMORY_CASES: dict[str, Case] = {
    "wan21": (4, {}, (5, 16, 16)),
    "wan22": (8, {}, (3, 16, 16)),
    "ltx": (8, {}, (5, 16, 16)),
    "hunyuan": (32, {"ch_mult": (1, 1, 1, 2)}, (3, 16, 8)),
    "hunyuan15": (4, {}, (3, 16, 8)),
    "minimax": (256, {"num_layers": 36}, (7, 4, 8)),
}


SMALL: dict[str, Case] = {"wan21": (32, {}, (5, 32, 32))}  # on a CPU, a band of it takes a slower convolution


def _case(kind: str, cases: dict[str, Case]) -> tuple[Any, torch.Tensor]:
    width, more, shape = cases[kind]
    latents = torch.randn(1, random_vaes.CHANNELS[kind], *shape, generator=torch.manual_seed(0))
    return random_vaes.make(kind, width, **more), latents


def speed(kind: str, cases: dict[str, Case], repeats: int, ceiling: bool) -> dict[str, Any]:
    """The ceiling is two stock decodes at once."""
    vae, latents = _case(kind, cases)
    stock = functools.partial(node, "VAEDecode", samples={"samples": latents})
    pool = node("SparSPPool", devices="cpu,cpu")
    ours = functools.partial(node, "SparSPVAEDecode", samples={"samples": latents}, vae=vae, pool=pool)
    error = float((ours() - stock(vae=vae)).abs().max())
    with ThreadPoolExecutor(2) as threads:
        runs = {"stock": lambda: timed(lambda: stock(vae=vae)), "pool": lambda: timed(ours)}
        if ceiling:
            twins = (vae, _case(kind, cases)[0])
            runs["ceiling"] = lambda: timed(lambda: list(threads.map(lambda each: stock(vae=each), twins))) / 2
        seconds = interleaved(runs, repeats)
    figures = {name: speed_up(seconds["stock"], seconds[name]) for name in runs if name != "stock"}
    return figures | {"stock_seconds": spread(seconds["stock"]), "largest_error": error}


@torch.inference_mode()
def peak_bytes(vae: Any, latents: torch.Tensor, workers: int) -> int:
    """The most that any worker holds at once, when so many of four simulated cards are given work."""
    from sparsp_core.engine.decoding import whole
    from sparsp_core.ui.progress import Progress

    speeds = [1.0] * workers + [0.001] * (4 - workers)
    with (
        Progress(lambda: None) as live,
        mock.patch.object(whole, "_gains", return_value=True),
        mock.patch.object(layout, "relative", return_value=speeds),
    ):
        whole.on_pool(vae, latents, PoolSettings(devices="0,1,2,3"), live)
    assert len(live.state["workers"]) == workers
    return max(worker["peak_bytes"] for worker in live.state["workers"])


def memory(kinds: list[str], cards: Path, results: Results) -> None:
    os.environ |= Machine(cards).fit(*["4090"] * 4).environment()  # only the workers get them
    for kind in kinds:
        case = _case(kind, MEMORY_CASES)
        one, two, four = (peak_bytes(*case, workers) for workers in (1, 2, 4))
        results.add(f"{kind}, memory", two=round(two / one, 2), four=round(four / one, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vaes", nargs="+", choices=CASES, help="default: all that this ComfyUI has")
    parser.add_argument("--rows", nargs="+", choices=(rows := ["speed", "small", "memory"]), default=rows)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--ceiling", action="store_true", help="also time two stock decodes at once")
    args, results = parser.parse_args(), Results("decoding")
    newer = Path(os.environ["COMFYUI_DIR"], "comfy", "ldm", "minimax").is_dir()
    kinds = args.vaes or [kind for kind in CASES if newer or kind != "minimax"]
    with tempfile.TemporaryDirectory() as folder:
        in_process.start(Path(folder))
        for kind in kinds if "speed" in args.rows else ():
            results.add(kind, **speed(kind, CASES, args.repeats, args.ceiling))
        if "small" in args.rows:
            results.add("wan21, 256x256", **speed("wan21", SMALL, args.repeats, args.ceiling))
        if "memory" in args.rows:
            memory(kinds, Path(folder, "cards"), results)


if __name__ == "__main__":
    main()
