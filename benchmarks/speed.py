"""Speed beside stock ComfyUI, through real servers, and how well the planner predicts and chooses."""

import argparse
import contextlib
import dataclasses
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.common import IMAGES, Results, interleaved, speed_up, spread, timed
from benchmarks.jobs import Job, free, serve
from sparsp_core.bootstrap import import_comfy
from sparsp_core.pool.settings import LINK_PRECISIONS
from testkit import random_models
from testkit.server import Server

BARS = ("81", "81-cfg", "patched", "289", "1025", "decode", "radial", "half-speed")
ROWS = (*BARS, "whole-job", "layouts", "throttled")


class Bench:
    """One server runs stock jobs and a pool of one worker. The other keeps the whole pool warm."""

    def __init__(self, alone: Server, pooled: Server, devices: str, repeats: int) -> None:
        self.alone, self.pooled, self.devices, self.repeats = alone, pooled, devices, repeats
        self.listed = list(map(str, range(torch.cuda.device_count()))) if devices == "auto" else devices.split(",")
        self.first_device = self.listed[0]

    def _two_at_once(self, job: Job) -> float:
        with ThreadPoolExecutor(2) as threads:
            return max(outcome.seconds for outcome in threads.map(job.stock, (self.alone, self.pooled))) / 2

    def compare(self, job: Job, *, one_worker: bool = False, ceiling: bool = False, repeats: int = 0) -> dict[str, Any]:
        outcomes = []

        def ours() -> float:
            outcomes.append(job.ours(self.pooled, self.devices))
            return outcomes[-1].seconds

        runs = {"stock": lambda: job.stock(self.alone).seconds, "pool": ours}
        short = dataclasses.replace(job, steps=1, frames=min(job.frames, 193 if job.width < 400 else 1))
        short.stock(self.alone)
        (job if job.frames == 81 and job.width < 400 else short).ours(self.pooled, self.devices)
        if one_worker:
            short.ours(self.alone, self.first_device)
            runs["one worker"] = lambda: job.ours(self.alone, self.first_device).seconds
        if ceiling and self.first_device == "cpu":
            short.stock(self.pooled)
            runs["ceiling"] = lambda: self._two_at_once(job)
        seconds = interleaved(runs, repeats or self.repeats)
        figures: dict[str, Any] = {name: speed_up(seconds["stock"], seconds[name]) for name in runs if name != "stock"}
        if "ceiling" in runs:
            figures["of_ceiling"] = speed_up(seconds["ceiling"], seconds["pool"])
        report = outcomes[-1].report
        figures |= {"stock_seconds": spread(seconds["stock"]), "layout": report["layout"], "workers": report["workers"]}
        for name in ("simulated", "estimated"):
            figures[name] = spread([o.report[f"{name}_seconds"] / o.report["sampling_seconds"] for o in outcomes])
        figures["outside_sampling"] = spread([o.seconds - o.report["sampling_seconds"] for o in outcomes])
        figures["outside_node"] = spread([o.seconds - o.report["seconds"] for o in outcomes])
        if job.vae:
            firsts = [next(at for at, kind, _ in o.events if kind == "sparsp.block") / o.seconds for o in outcomes]
            figures["first_block_at"] = spread(firsts)
        return figures

    def of_ceiling(self, job: Job, repeats: int) -> dict[str, Any]:
        """The pool's videos in an hour, as a share of those of two stock servers that work at once."""
        short, outcomes = dataclasses.replace(job, steps=1, frames=5), []
        self._two_at_once(short)
        dataclasses.replace(short, frames=85).ours(self.pooled, self.devices)

        def ours() -> float:
            outcomes.append(job.ours(self.pooled, self.devices))
            return outcomes[-1].seconds

        seconds = interleaved({"pool": ours, "ceiling": lambda: self._two_at_once(job)}, repeats)
        figures = {"of_ceiling": speed_up(seconds["ceiling"], seconds["pool"]), "seconds": spread(seconds["pool"])}
        return figures | {key: outcomes[-1].report[key] for key in ("layout", "workers")}

    def layouts(self, job: Job) -> dict[str, Any]:
        """The layout that the planner takes when it is left alone, beside each that can be forced."""
        figures = {}
        for stages in [0, *(n for n in range(1, len(self.listed) + 1) if len(self.listed) % n == 0)]:
            devices = ",".join(self.listed) if stages else self.devices
            reports = [job.ours(self.pooled, devices, stages).report for _ in range(self.repeats)]
            figures[f"{stages} stage(s)" if stages else "planner"] = {
                "seconds": spread([report["sampling_seconds"] for report in reports]),
                "simulated": reports[-1]["simulated_seconds"],
                "layout": {key: reports[-1]["layout"][key] for key in ("stages", "ranks", "lanes", "exchange")},
            }
        chosen, *forced = (row["seconds"]["median"] for row in figures.values())
        return {**figures, "choice_over_best": round(chosen / min(forced), 3)}

    @contextlib.contextmanager
    def second_worker_at_half_speed(self) -> Iterator[None]:
        """A busy process shares its core, from before the workers measure themselves."""
        free(self.pooled)
        server, done = psutil.Process(self.pooled.process.pid), threading.Event()
        spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
        psutil.Process(spinner.pid).cpu_affinity([1])

        def pin() -> None:
            while not done.wait(0.5):
                for core, worker in enumerate(sorted(server.children(), key=lambda child: child.pid)):
                    for thread in worker.threads():
                        with contextlib.suppress(psutil.Error):
                            psutil.Process(thread.id).cpu_affinity([core])

        threading.Thread(target=pin, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            spinner.kill()


def stand_ins(models: Path) -> tuple[Job, Job, Job]:
    """Half of the work in attention, at Wan's depth and shallower; and a layer with 70% at 21 x 30 x 52 tokens."""
    import_comfy(os.environ["COMFYUI_DIR"], {"cpu": True})
    for name, layers in (("deep", 30), ("half", 6)):
        weights = random_models.wan(2, layers, ffn_dim=704)
        random_models.save(weights, models / "diffusion_models" / f"{name}.safetensors")
    random_models.save(random_models.wan(1, 1, ffn_dim=13000), models / "diffusion_models" / "wide.safetensors")
    random_models.save(random_models.wan_vae(2), models / "vae" / "thin.safetensors")
    usual = Job(model="half.safetensors", width=160, height=128, text_tokens=24, vae="thin.safetensors")
    large = Job(model="wide.safetensors", width=832, height=480, text_tokens=24, radial_dense_layers=0)
    return dataclasses.replace(usual, model="deep.safetensors"), usual, large


def plot(rows: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    shown = {name: row["pool"] for name, row in reversed(rows.items()) if "pool" in row}
    if len(shown) < len(BARS):
        return
    figure = Figure(figsize=(7, 0.9 + 0.34 * len(shown)), layout="constrained")
    axes, medians = figure.subplots(), [row["median"] for row in shown.values()]
    ranges = [[abs(row[end] - row["median"]) for row in shown.values()] for end in ("low", "high")]
    axes.barh(list(shown), medians, xerr=ranges, color="#3c9a5f")
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xlabel("speed over stock on one device (median and range)")
    figure.savefig(IMAGES / "speed.png", dpi=110)


def run_rows(bench: Bench, jobs: list[Job], wanted: list[str], results: Results) -> None:
    deep, shallow, large = jobs

    def job(frames: int, like: Job = shallow, **changes: Any) -> Job:
        return dataclasses.replace(like, **{"frames": frames, "vae": None, **changes})

    few = (bench.repeats + 1) // 2
    rows = {
        "81": ("81 frames, CFG 1", job(81, deep), {"one_worker": True, "ceiling": True}),
        "81-cfg": ("81 frames, CFG 5", job(81, deep, cfg=5.0), {"one_worker": True}),
        "patched": ("81 frames, override and EasyCache", job(81, deep, patched=True, steps=8), {}),
        "289": ("289 frames", job(289), {"one_worker": True, "ceiling": True, "repeats": few}),
        "1025": ("1,025 frames", job(1025), {"repeats": few}),
        "decode": ("1,025 frames, decoded", job(1025, deep, vae=deep.vae), {"ceiling": True, "repeats": few}),
        "radial": ("81 frames at 480p, radial", large, {"repeats": few}),
    }
    for key, (name, which, options) in rows.items():
        if key in wanted:
            results.add(name, **bench.compare(which, **options))  # type: ignore[arg-type]
    if "whole-job" in wanted and bench.first_device == "cpu":
        narrow = job(1025, vae=shallow.vae, width=shallow.width // 2)
        results.add("1,025 frames, decoded, 6 layers", **bench.of_ceiling(narrow, few))
    if "layouts" in wanted:
        for frames in (81, 193):
            results.add(f"layouts, {frames} frames", **bench.layouts(job(frames)))
    if "throttled" in wanted:
        job(81).ours(bench.pooled, bench.devices)
        job(81).load(bench.pooled, link=4e7)
        for frames in (81, 193):
            results.add(f"layouts, {frames} frames, 40 MB/s", **bench.layouts(job(frames)))
    if "half-speed" in wanted and bench.first_device == "cpu":
        with bench.second_worker_at_half_speed():
            results.add("289 frames, one worker at half speed", **bench.compare(job(289, deep), repeats=few))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--repeats", type=int, default=5, help="for the short jobs; the long ones get half")
    parser.add_argument("--devices", help="default: auto, which lets the planner choose among the GPUs; else cpu,cpu")
    parser.add_argument("--link-precision", choices=LINK_PRECISIONS, default="exact")
    parser.add_argument("--models", type=Path, help="ComfyUI's models folder, to use real weights at 832x480")
    parser.add_argument("--model", default="wan2.1_t2v_1.3B_fp16.safetensors")
    parser.add_argument("--vae", default="wan_2.1_vae.safetensors")
    args = parser.parse_args()
    exact = args.link_precision == "exact"
    results = Results("speed" if exact else f"speed-{args.link_precision}")
    devices = args.devices or ("auto" if torch.cuda.device_count() else "cpu,cpu")
    with tempfile.TemporaryDirectory() as scratch:
        models = args.models.resolve() if args.models else Path(scratch, "models")
        real = Job(model=args.model, width=832, height=480, text_tokens=512, vae=args.vae)
        radial = dataclasses.replace(real, vae=None, radial_dense_layers=-1)
        chosen = (real, real, radial) if args.models else stand_ins(models)
        jobs = [dataclasses.replace(job, link_precision=args.link_precision) for job in chosen]
        flags = ["--cpu"] * devices.startswith("cpu")
        with serve(Path(scratch, "a"), models, flags) as alone, serve(Path(scratch, "b"), models, flags) as pooled:
            seconds = timed(lambda: run_rows(Bench(alone, pooled, devices, args.repeats), jobs, args.rows, results))
    if exact:
        plot(results.rows)
    print(f"Done in {seconds:.0f} s.")


if __name__ == "__main__":
    main()
