"""On a card, whole calls of attention and the link. On a CPU, the portable kernel, the link and the exchanges.

It needs only torch: python -m benchmarks.attention
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch

from benchmarks.common import Results, interleaved, speed_up, timed
from benchmarks.link import link
from sparsp_core.attention.kernels.portable import gathered
from sparsp_core.attention.mask import TileMask
from sparsp_core.attention.packing import Packing
from sparsp_core.attention.settings import Attention
from sparsp_core.attention.tiles import Grid
from sparsp_core.diagnostics import attention_calls
from sparsp_core.diagnostics.attention_calls import RADIAL
from sparsp_core.planner import cost, profiles
from sparsp_core.planner.windows import whole_clip
from sparsp_core.planner.work import Work
from sparsp_core.pool import startup
from sparsp_core.pool.devices import Device
from sparsp_core.pool.pool import Pool
from sparsp_core.pool.requests import Begin
from testkit.attention_service import SERVICE, TimeAttention, even_spread, model_call_for
from testkit.measures import peak_during
from testkit.slow_link import Throttle

GRIDS = (Grid(21, 30, 52), Grid(21, 45, 80))
HEADS, WIDTH = 8, 16  # narrow heads keep the run short; the throttle is set from the speed at this width
CARD_FLOPS, CARD_LINKS = 165e12, {"x16": 25e9, "x4": 6.5e9}
_sdpa = torch.nn.functional.scaled_dot_product_attention


@torch.inference_mode()
def kernel(results: Results) -> None:
    q, k, v = torch.randn(3, 2, 128 * 64, 128)
    tiles = Packing(torch.full((64,), 128), q.device)
    for density in (0.25, 0.5):
        mask = TileMask(torch.rand(2, 64, 64).argsort(2) < 64 * density, tiles, tiles)
        runs: dict[str, Any] = {
            "dense": functools.partial(_sdpa, q[None], k[None], v[None]),
            "sparse": functools.partial(gathered, q, k, v, mask),
        }
        seconds = interleaved({name: functools.partial(timed, run) for name, run in runs.items()}, 5)
        results.add(
            f"kernel at density {density}",
            share_of_ideal=speed_up([density * s for s in seconds["dense"]], seconds["sparse"]),
        )
    rss, build = lambda: psutil.Process().memory_info().rss, lambda: RADIAL.mask(GRIDS[1], RADIAL.key_tiles(GRIDS[1]))
    before = rss()
    results.add(
        "720p mask", megabytes=round((peak_during(build, rss, 0.001)[0] - before) / 1e6), seconds=round(timed(build), 3)
    )


def _start(transport: str) -> "contextlib.closing[Pool]":
    return contextlib.closing(startup.start([Device()] * 2, transport, SERVICE, {}, lambda: None).pool)


def _auto(grid: Grid, link_bytes: float) -> str:
    """What the cost model chooses for the emulated cards."""
    network = dataclasses.replace(profiles.network(128 * HEADS, HEADS, 0, 1, 2), prompt_tokens=0)
    sparsity = Attention(pattern=RADIAL, dense_steps=0).sparsity(grid, 1)
    work = Work(network=network, plan=whole_clip(grid.latents), area=grid.area, model_calls=(1,), sparsity=sparsity)
    cards = [dataclasses.replace(profiles.CARDS["4090"], attention_flops=CARD_FLOPS, link_bytes=link_bytes)] * 2
    return min(
        ("routed", "ulysses"),
        key=lambda way: cost.layer_seconds(work, cards, (1, 1), way, grid.tokens, grid.tokens, True),
    )


def exchanges(results: Results, grids: Sequence[Grid]) -> None:
    with _start("shared") as pool:

        def run(grid: Grid, way: str) -> float:
            job = model_call_for(even_spread(grid, RADIAL, 2), "ulysses" if "ulysses" in way else "routed")
            pool.call([0, 1], Begin())
            return max(pool.call([0, 1], TimeAttention(job, (HEADS, WIDTH), way)))

        for grid in grids:
            pool.call([0, 1], Throttle(None))
            compute = run(grid, "routed")
            moved = max(pool.meters[rank]["kv_bytes"] for rank in (0, 1))
            pairs = float(RADIAL.mask(grid, RADIAL.key_tiles(grid)).float().mean()) * grid.tokens**2
            flops = 4 * pairs * WIDTH * HEADS / 2 / compute
            for name, link_bytes in CARD_LINKS.items():
                rate = 2 * link_bytes * flops / CARD_FLOPS  # twice, since values here have four bytes
                pool.call([0, 1], Throttle(rate))
                ways = {way: run(grid, way) for way in ("routed", "ulysses", "blocking ulysses", "ring")}
                figures: dict[str, Any] = {
                    f"{way} over routed": round(ways[way] / ways["routed"], 2)
                    for way in itertools.islice(ways, 1, None)
                }
                figures["routed over its bound"] = round(ways["routed"] / max(compute, moved / rate), 2)
                figures["auto over the best"] = round(ways[choice := _auto(grid, link_bytes)] / min(ways.values()), 2)
                results.add(f"exchange at {grid.latents}x{grid.height}x{grid.width}, {name}", **figures, auto=choice)


def _grid(text: str) -> Grid:
    sides = text.lower().split("x")
    if len(sides) != 3 or not all(side.isdigit() and int(side) for side in sides):
        raise argparse.ArgumentTypeError(f"{text!r} is not latents x height x width in tokens, such as 21x30x52")
    return Grid(*map(int, sides))


if __name__ == "__main__":
    usual = ["calls", "link"] if torch.cuda.is_available() else ["kernel", "link", "exchanges"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=["calls", "kernel", "link", "exchanges"], default=usual)
    parser.add_argument("--grids", nargs="+", type=_grid, default=GRIDS, help="for calls and exchanges")
    parser.add_argument("--heads", type=int, default=12, help="for calls")
    args = parser.parse_args()
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    parts: dict[str, Callable[[Results], None]] = {
        "calls": lambda results: results.extend(attention_calls.rows(device, args.grids, args.heads, flex=True)),
        "kernel": kernel,
        "link": link,
        "exchanges": functools.partial(exchanges, grids=args.grids),
    }
    for row in args.rows:
        parts[row](Results("attention"))
