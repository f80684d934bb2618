"""Seams and drift of each mode on the trained toy. The rows with stock context windows need ComfyUI 0.33 or newer."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw

from benchmarks.common import IMAGES, Results
from sparsp_core import toy
from sparsp_core.planner.blocks import Blocks, BlockSettings
from sparsp_core.planner.windows import plan_windows
from testkit import in_process, toy_clips
from testkit.in_process import node
from testkit.toy_measures import measures

_INDEPENDENT = {"noise_mode": "independent"}
TEXT_ROWS: dict[str, dict[str, Any]] = {
    "blend": {"context_mode": "blend"},
    "stock with FreeNoise": {"stock": {"freenoise": True}},
    "stock": {"stock": {"freenoise": False}},
    "blend, no lead-in": {"context_mode": "blend", "lead_in": False},
    "blend, anchor": {"context_mode": "blend", "anchor": "on"},
    "chain": {"context_mode": "chain"},
    "chain, independent": {"context_mode": "chain", **_INDEPENDENT},
    "matched": {"context_mode": "matched"},
    "matched, cache": {"context_mode": "matched", "lookahead_latents": 4},
    "matched, independent": {"context_mode": "matched", **_INDEPENDENT},
    "paper": {"context_mode": "paper"},
    "paper, no cache": {"context_mode": "paper", "lookahead_latents": 0},
    "paper, independent": {"context_mode": "paper", **_INDEPENDENT},
    "whole clip": {"block_latents": 10_000},
}
IMAGE_ROWS: dict[str, dict[str, Any]] = {
    f"image: {mode}{', anchor' * (anchor == 'on')}": {"context_mode": mode, "anchor": anchor}
    for mode, anchor in (("blend", "on"), ("blend", "off"), ("matched", "on"), ("chain", "on"), ("chain", "off"))
} | {f"image: chain, hold {hold}": {"context_mode": "chain", "anchor": "off", "hold_colour": hold} for hold in (0.5, 1)}
REDO_ROWS = {
    f"redo, {name}": row
    for name, row in (TEXT_ROWS | IMAGE_ROWS).items()
    if name in ("blend", "image: blend, anchor", "image: chain")
}
_ROWS = TEXT_ROWS | IMAGE_ROWS | REDO_ROWS


def _context_windows(model: Any, like: Blocks, freenoise: bool) -> Any:
    sizes = {"context_length": like.block_latents + like.context_latents, "context_overlap": like.context_latents}
    kind = {"context_schedule": "standard_static", "fuse_method": "pyramid", "dim": 2, "causal_window_fix": True}
    return node("ContextWindowsManual", model=model, **sizes, **kind, freenoise=freenoise)


def _mean_and_error(values: torch.Tensor) -> list[float]:
    return [round(float(values.mean()), 4), round(float(values.std()) / len(values) ** 0.5, 4)]


class Bench:
    """No prompt names the background, or with an image the shape."""

    def __init__(self, seeds: int) -> None:
        self.models = [node("UNETLoader", unet_name=file.name) for file in (toy.MODEL_FILE, toy.IMAGE_MODEL_FILE)]
        self.vae = node("VAELoader", vae_name=toy.VAE_FILE.name)
        random.seed(0)
        torch.manual_seed(0)
        self.starts = torch.stack([toy_clips.render(toy_clips.Scene.draw(), 1) for _ in range(seeds)])

    def _inputs(self, seed: int, from_image: bool, latents: int, steps: int) -> dict[str, Any]:
        usual = {"seed": seed, "steps": steps, "cfg": 1.0, "scheduler": "simple", "model": self.models[from_image]}
        if not from_image:
            positive, negative = node("SparSPToyPrompt")
            latent = {"samples": torch.zeros(1, 16, latents, 8, 8)}
        else:
            positive, negative = node("SparSPToyPrompt", colour=toy.ANY, shape=toy.ANY)
            sizes = {"vae": self.vae, "width": toy_clips.SIZE, "height": toy_clips.SIZE, "seconds": (latents - 1) / 4}
            image = (self.starts[seed].movedim(0, -1) + 1) / 2
            positive, negative, latent = node(
                "SparSPWanLongVideo", positive=positive, negative=negative, **sizes, start_image=image
            )
        return {**usual, "positive": positive, "negative": negative, "latent_image": latent}

    def sample(
        self, row: dict[str, Any], from_image: bool, latents: int, steps: int
    ) -> tuple[torch.Tensor, list[int], int]:
        """The latents of each seed, the borders, and the latents that go through the model in a step."""
        chosen = BlockSettings(context_mode="blend") if "stock" in row else BlockSettings(**row)
        blocks = chosen.resolve(latents=latents, trained=21, from_image=from_image, can_cache=True)
        plan, videos = plan_windows(blocks, latents), []
        for seed in range(len(self.starts)):
            inputs = self._inputs(seed, from_image, latents, steps)
            if "stock" in row:
                inputs["model"] = _context_windows(inputs["model"], blocks, **row["stock"])
                latent = node("KSampler", **inputs)
            else:
                latent, _, report = node("SparSPSampler", **inputs, blocks=chosen)
                assert json.loads(report)["window_passes"] == steps * len(plan.windows)
            videos.append(latent["samples"])
        edges = {edge for window in plan.windows for edge in (window.kept.start, window.kept.stop)} - {0, latents}
        borders = sorted(edges) or list(range(20, latents, 13))
        return torch.cat(videos), borders, sum(len(window.latents) for window in plan.windows)

    def redone(
        self, videos: torch.Tensor, row: dict[str, Any], from_image: bool, steps: int
    ) -> tuple[torch.Tensor, list[int]]:
        """Each video with four seconds in its middle made again, and that range's two ends."""
        first, found = videos.shape[2] // 2, []
        for seed, samples in enumerate(videos.split(1)):
            inputs = self._inputs(seed, from_image, videos.shape[2], steps) | {"seed": 1000 + seed}
            start = (4 * first - 3) / 16
            inputs["latent_image"] = node(
                "SparSPRedo", samples={"samples": samples}, start_seconds=start, end_seconds=start + 4
            )
            found.append(node("SparSPSampler", **inputs, blocks=BlockSettings(**row))[0]["samples"])
        return torch.cat(found), [first, first + 16]

    def as_seen(self, videos: torch.Tensor, on: str) -> torch.Tensor:
        """Normalised latents: the videos' own, or the toy's fixed code for their decoded frames."""
        if on == "latents":
            return self.models[0].model.process_latent_in(videos)
        clips = (self.vae.decode(video)[0].movedim(-1, 0) * 2 - 1 for video in videos.split(1))
        return torch.stack([toy_clips.to_latents(clip) for clip in clips])

    def strip(self, videos: dict[str, torch.Tensor]) -> None:
        """The first seed, at latents 16 to 27 and at the last four."""
        picture = Image.new("RGB", (150 + 16 * 50 + 10, 50 * len(videos)), "white")
        for row, (name, latents) in enumerate(videos.items()):
            ends = (self.vae.decode(part)[0, ::4] for part in (latents[:1, :, 12:28], latents[:1, :, -8:]))
            frames = (torch.cat([part[4:] for part in ends]) * 255).byte().numpy()
            ImageDraw.Draw(picture).text((4, 50 * row + 18), name, fill="black")
            for column, frame in enumerate(frames):
                picture.paste(
                    Image.fromarray(frame).resize((48, 48)), (150 + 50 * column + 10 * (column > 11), 50 * row)
                )
        picture.save(IMAGES / "modes.jpg", quality=90)


@torch.inference_mode()
def main(args: argparse.Namespace) -> None:
    bench, results, shown = Bench(args.seeds), Results("quality"), {}
    for steps in args.steps:
        for latents in args.latents:
            for name in args.rows:
                from_image, row = "image" in name, _ROWS[name]
                samples, borders, cost = bench.sample(row, from_image, latents, steps)
                start = torch.stack([toy_clips.to_latents(clip) for clip in bench.starts]) if from_image else None
                found = measures(bench.as_seen(samples, args.on), borders, toy.DIRECTIONS["right"], start)
                if name in REDO_ROWS:
                    samples, ends = bench.redone(samples, row, from_image, steps)
                    again = measures(bench.as_seen(samples, args.on), ends, toy.DIRECTIONS["right"])
                    found |= {
                        f"{kind} jump, redo's ends": again[f"{kind} jump, border"] for kind in ("colour", "motion")
                    }
                figures = {key: _mean_and_error(values) for key, values in found.items()}
                results.add(
                    f"{name} | {steps} | {latents} | {args.seeds} | {args.on}",
                    **figures,
                    passes=round(steps * cost / 21),
                )
                if (
                    (steps, latents) == (4, 257)
                    and "independent" not in name
                    and "no " not in name
                    and "hold" not in name
                    and name not in REDO_ROWS
                ):
                    shown[name] = samples[:1]
    if len(shown) > 3:
        bench.strip(shown)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=list(_ROWS), metavar="ROW")
    parser.add_argument("--on", choices=("frames", "latents"), default="frames", help="what is measured")
    parser.add_argument("--steps", nargs="+", type=int, default=[4, 30])
    parser.add_argument("--latents", nargs="+", type=int, default=[137, 257], help="137 is ten windows of blend")
    parser.add_argument("--seeds", type=int, default=16)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as base:
        in_process.start(Path(base))
        main(arguments)
