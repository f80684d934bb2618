"""What link_precision int8 changes: in tensors with outlier channels, and in the toy's videos."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.common import Results
from sparsp_core.planner.work import INT8_GROUP
from sparsp_core.transport import precision
from testkit.measures import error, with_outliers

_sdpa: Any = torch.nn.functional.scaled_dot_product_attention


def _through(x: Tensor) -> Tensor:
    return precision.unpack(*precision.pack([x]))[0]


def _across_channels(x: Tensor) -> Tensor:
    """The usual way, for comparison: a group is neighbouring channels of one token."""
    groups = x.float().unflatten(-1, (-1, INT8_GROUP))
    steps = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / steps).round() * steps).flatten(-2).to(x.dtype)


def tensors(results: Results) -> None:
    """The error of the ordinary values, and of attention whose keys have such channels."""
    ways = {"ours": _through, "groups across channels": _across_channels}
    for kind, dim, times in [("channels", -1, 1), ("channels", -1, 10), ("channels", -1, 100), ("tokens", -2, 10)]:
        x, usual = with_outliers(times, dim)
        figures = {
            name: round(error(way(x).movedim(dim, 0)[usual], x.movedim(dim, 0)[usual]), 4) for name, way in ways.items()
        }
        if kind == "channels":
            # The queries are smaller where the keys are larger, so that every channel still counts alike.
            qkv = [with_outliers(1 / times, seed=1)[0], x, with_outliers(1, seed=2)[0]]
            exact = _sdpa(*(each[None].float() for each in qkv))
            for name, way in ways.items():
                figures[f"attention, {name}"] = round(error(way(_sdpa(*(way(y)[None].float() for y in qkv))), exact), 4)
        results.add(f"{kind} {times} times as large", **figures)


def toy(results: Results) -> None:
    """Four prompts of 81 frames, each against the same seed on an exact link."""
    from sparsp_core.toy import DIRECTIONS, MODEL_FILE, VAE_FILE
    from testkit import in_process
    from testkit.in_process import node

    with tempfile.TemporaryDirectory() as base:
        in_process.start(Path(base))
        model, vae = node("UNETLoader", unet_name=MODEL_FILE.name), node("VAELoader", vae_name=VAE_FILE.name)

        def run(steps: int, **pool: object) -> tuple[Tensor, Tensor, int]:
            latents, moved = [], 0
            for seed, direction in enumerate(DIRECTIONS):
                positive, negative = node("SparSPToyPrompt", direction=direction)
                inputs = {"model": model, "positive": positive, "negative": negative, "seed": seed, "steps": steps}
                inputs |= {"cfg": 1.0, "latent_image": {"samples": torch.zeros(1, 16, 21, 8, 8)}}
                latent, _, report = node("SparSPSampler", **inputs, pool=node("SparSPPool", **pool))
                latents.append(latent["samples"])
                moved += json.loads(report)["traffic"]["kv_bytes"]
            return torch.cat(latents), node("VAEDecode", samples={"samples": torch.cat(latents)}, vae=vae), moved

        layouts = [(2, 2, "auto"), (2, 1, "routed"), (2, 1, "ulysses"), (4, 1, "ulysses")]
        for workers, stages, exchange in layouts:
            for steps in (4, 20):
                pool = {"devices": ",".join(["cpu"] * workers), "stages": stages, "exchange": exchange}
                exact, packed = (run(steps, **pool, link_precision=each) for each in ("exact", "int8"))
                results.add(
                    f"toy, {workers} workers, {stages} stage(s), {exchange}, {steps} steps",
                    latent_error=round(error(packed[0], exact[0]), 5),
                    psnr=round(-10 * float((packed[1] - exact[1]).square().mean().log10()), 1),
                    share_of_fp32_bytes=round(packed[2] / exact[2], 3) if exact[2] else None,
                )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tensors, toy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=parts, default=list(parts))
    for row in parser.parse_args().rows:
        parts[row](Results("precision"))
