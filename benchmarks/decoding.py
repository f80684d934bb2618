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

from benchmarks import emulation
from benchmarks.common import Results, interleaved, speed_up, spread, timed
from scripts import in_process, random_vaes
from scripts.in_process import node
from sparsp_core.pool.settings import PoolSettings

# The width of each VAE, what else differs from the released one, and the latents' length, rows and columns.
# The pictures have a portrait video's rows but few columns. PyTorch's CPU takes a slower convolution for a tensor with
# few rows and channels, and would otherwise take it for a band and not for the whole.
CASES: dict[str, tuple[int, dict[str, Any], tuple[int, int, int]]] = {
    "wan21": (48, {}, (5, 104, 2)),
    "wan22": (48, {}, (3, 80, 2)),
    "ltx": (48, {"layers": 2}, (4, 40, 2)),
    "hunyuan": (32, {}, (4, 104, 2)),
    "hunyuan15": (24, {}, (3, 80, 1)),
    "minimax": (256, {"num_layers": 8}, (12, 16, 40)),
}


def _case(kind: str) -> tuple[Any, torch.Tensor]:
    width, more, shape = CASES[kind]
    latents = torch.randn(1, random_vaes.CHANNELS[kind], *shape, generator=torch.manual_seed(0))
    return random_vaes.make(kind, width, **more), latents


def speed(kind: str, repeats: int) -> dict[str, Any]:
    """The ceiling is two stock decodes at once."""
    (vae, latents), (twin, _) = _case(kind), _case(kind)
    stock = functools.partial(node, "VAEDecode", samples={"samples": latents})
    pool = node("SparSPPool", devices="cpu,cpu")
    ours = functools.partial(node, "SparSPVAEDecode", samples={"samples": latents}, vae=vae, pool=pool)
    error = float((ours() - stock(vae=vae)).abs().max())
    with ThreadPoolExecutor(2) as threads:
        runs = {
            "stock": lambda: timed(lambda: stock(vae=vae)),
            "pool": lambda: timed(ours),
            "ceiling": lambda: timed(lambda: list(threads.map(lambda each: stock(vae=each), (vae, twin)))) / 2,
        }
        seconds = interleaved(runs, repeats)
    figures = {name: speed_up(seconds["stock"], seconds[name]) for name in ("pool", "ceiling")}
    return figures | {"stock_seconds": spread(seconds["stock"]), "largest_error": error}


@torch.inference_mode()
def peak_bytes(vae: Any, latents: torch.Tensor, workers: int) -> int:
    """The most that any worker holds at once, on emulated cards. The node itself leaves one device to ComfyUI."""
    from sparsp_core.host.decode import whole
    from sparsp_core.host.ui.live import Live

    with Live(lambda: None) as live:
        whole.on_pool(vae, latents, PoolSettings(devices=",".join(["cpu"] * workers)), live)
    return max(worker["card_peak_bytes"] for worker in live.state["workers"])


def memory(kinds: list[str], cards: Path, results: Results) -> None:
    from sparsp_core.host.engine import pools

    pools.close_idle()
    emulation.describe(cards, [emulation.Card(1000)] * 4)
    os.environ[emulation.VARIABLE], cases = str(cards), {kind: _case(kind) for kind in kinds}
    with mock.patch.object(pools, "SERVICE", emulation.SERVICE):
        peaks = {workers: {kind: peak_bytes(*cases[kind], workers) for kind in kinds} for workers in (1, 2, 4)}
    for kind in kinds:
        results.add(f"{kind}, memory", **{str(n): round(peaks[n][kind] / peaks[1][kind], 2) for n in (2, 4)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vaes", nargs="+", choices=CASES, help="default: all that this ComfyUI has")
    parser.add_argument("--rows", nargs="+", choices=("speed", "memory"), default=["speed", "memory"])
    parser.add_argument("--repeats", type=int, default=5)
    args, results = parser.parse_args(), Results("decoding")
    newer = Path(os.environ["COMFYUI_DIR"], "comfy", "ldm", "minimax").is_dir()
    kinds = args.vaes or [kind for kind in CASES if newer or kind != "minimax"]
    with tempfile.TemporaryDirectory() as folder:
        in_process.start(Path(folder))
        for kind in kinds if "speed" in args.rows else ():
            results.add(kind, **speed(kind, args.repeats))
        if "memory" in args.rows:
            memory(kinds, Path(folder, "cards.json"), results)


if __name__ == "__main__":
    main()
