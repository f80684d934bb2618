"""What drafts cost and when the first one comes: the toy on two warm workers, beside the same job with no drafts.

`drawing` is the share of a run that is spent in making drafts, and `over_none` the ratio of the two runs' times.
The VAE is a narrow one, so that decoding does not make every share look small.
"""

import argparse
import contextlib
import functools
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.common import Results, interleaved, speed_up, spread, timed
from sparsp_core.video import mp4
from sparsp_core.video.drafts import Drafts
from testkit import in_process, random_models
from testkit.in_process import node

# The context mode, seconds, steps and pixels on a side.
_JOBS = {
    "blend": ("blend", 40, 20, 64),
    "blend-4": ("blend", 40, 4, 64),
    "paper": ("paper", 20, 20, 64),
    "matched": ("matched", 20, 20, 64),
    "chain": ("chain", 20, 20, 64),
    "one-block": ("auto", 5, 20, 128),
    "one-block-4": ("auto", 5, 4, 192),
}
_seeds = itertools.count()


@contextlib.contextmanager
def _watched(owner: Any, name: str) -> Iterator[list[tuple[float, float]]]:
    """When each call of a method began and ended."""
    original, calls = getattr(owner, name), []

    def watch(*args: Any) -> Any:
        began = time.perf_counter()
        result = original(*args)
        calls.append((began, time.perf_counter()))
        return result

    with mock.patch.object(owner, name, watch):
        yield calls


def _job(mode: str, seconds: int, steps: int, pixels: int) -> Callable[..., Any]:
    import comfy.sd

    vae, (positive, negative) = comfy.sd.VAE(random_models.wan_vae(4)), node("SparSPToyPrompt")
    inputs = {"model": node("UNETLoader", unet_name="sparsp_toy_wan.safetensors"), "vae": vae, "cfg": 1.0}
    inputs |= {"positive": positive, "negative": negative, "steps": steps, "scheduler": "simple"}
    inputs["latent_image"] = {"samples": torch.zeros(1, 16, 4 * seconds + 1, pixels // 8, pixels // 8)}
    inputs |= {"pool": node("SparSPPool", devices="cpu,cpu"), "blocks": node("SparSPBlocks", context_mode=mode)}
    return lambda **changes: node("SparSPSampler", **inputs | changes, seed=next(_seeds))


def _compare(job: Callable[..., Any], repeats: int) -> dict[str, Any]:
    from sparsp_core.sampling.output_buffer import OutputBuffer
    from sparsp_core.ui.progress import StreamProgress

    shares: dict[str, list[float]] = {"first_draft_at": [], "first_block_at": [], "drawing": [], "drafts": []}

    def with_drafts() -> float:
        with contextlib.ExitStack() as stack:
            methods = (
                (StreamProgress, "draft"),
                (StreamProgress, "segment"),
                (Drafts, "pump"),
                (Drafts, "finish"),
                (OutputBuffer, "predicted"),
            )
            drafts, blocks, *costs = (stack.enter_context(_watched(*method)) for method in methods)
            began, seconds = time.perf_counter(), timed(job)
        shares["first_draft_at"].append((drafts[0][0] - began) / seconds)
        shares["first_block_at"].append((blocks[0][0] - began) / seconds)
        shares["drawing"].append(sum(end - start for calls in costs for start, end in calls) / seconds)
        shares["drafts"].append(len(drafts))
        return seconds

    def without() -> float:
        with (
            mock.patch.object(OutputBuffer, "predicted", lambda *_: None),
            mock.patch.object(Drafts, "pump", lambda *_: None),
        ):
            return timed(job)

    job(steps=1)
    seconds = interleaved({"drafts": with_drafts, "none": without}, repeats)
    figures = {name: spread(values) for name, values in shares.items()}
    return figures | {"over_none": speed_up(seconds["drafts"], seconds["none"]), "seconds": spread(seconds["none"])}


def _milliseconds(folder: Path, rows: int, columns: int) -> dict[str, float]:
    """For one draft of five seconds in a real size, of noise, which is the slowest to encode."""
    import comfy.latent_formats

    from sparsp_core.ui.previewers import colours

    paint = functools.partial(colours, comfy.latent_formats.Wan21(), torch.randn(1, 16, 21, rows, columns))
    return spread([1e3 * timed(lambda: mp4.write_draft(folder / "d.mp4", paint()[0].numpy(), 5)) for _ in range(9)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(_JOBS)}, sizes")
    parser.add_argument("--repeats", type=int, default=3)
    args, results = parser.parse_args(), Results("drafts")
    with tempfile.TemporaryDirectory() as scratch:
        in_process.start(Path(scratch))
        for row in args.rows or [*_JOBS, "sizes"]:
            if row == "sizes":
                sizes = {"480p_ms": (60, 104), "720p_ms": (90, 160)}
                results.add(row, **{name: _milliseconds(Path(scratch), *size) for name, size in sizes.items()})
            else:
                results.add(row, **_compare(_job(*_JOBS[row]), args.repeats))


if __name__ == "__main__":
    main()
