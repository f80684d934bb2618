"""Films and exports on two workers, against two independent stock processes, and an export's RAM."""

import argparse
import functools
import itertools
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.common import Results, interleaved, speed_up, times_of_workers
from benchmarks.jobs import Job, serve
from sparsp_core import toy
from sparsp_core.bootstrap import import_comfy
from testkit import frame_models, random_models
from testkit.graph import Graph
from testkit.measures import peak_during
from testkit.server import Server
from testkit.submit import submit

_CLIP = Job(model="wan.safetensors", width=256, height=192, text_tokens=8)
_FILMS = {"six shots": [81] * 6, "unequal shots": [81, 17, 49, 33, 81]}
_changes = itertools.count(1)  # so that nothing comes from ComfyUI's cache


def _export(server: Server, frames: int, side: int, model: str, *, stock: bool = False, **settings: object) -> float:
    graph = Graph(server.request("/object_info"))
    empty = graph.add("EmptyHunyuanLatentVideo", width=side, height=side, length=frames)
    latent = graph.add("LatentMultiply", samples=empty, multiplier=next(_changes) / 1000)
    given = {"samples": latent, "vae": graph.add("VAELoader", vae_name=toy.VAE_FILE.name)}
    upscaler = graph.add("UpscaleModelLoader", model_name=f"{model}.safetensors")
    if stock:
        large = graph.add("ImageUpscaleWithModel", upscale_model=upscaler, image=graph.add("VAEDecode", **given))
        graph.add("SaveVideo", video=graph.add("CreateVideo", images=large, fps=16))
    else:
        pool = graph.add("SparSPPool", devices="cpu,cpu", idle_minutes=60)
        graph.add("SparSPExport", **given, upscale_model=upscaler, pool=pool, **settings)
    return submit(server, graph).seconds


def _against(name: str, ceiling: Callable[[], float], ours: Callable[[], float], repeats: int) -> None:
    seconds = interleaved({"two processes": ceiling, "pool": ours}, repeats)
    Results("films").add(name, of_ceiling=speed_up(seconds["two processes"], seconds["pool"]), seconds=seconds)


def film(name: str, servers: list[Server], repeats: int) -> None:
    def ours() -> float:
        outcome = _CLIP.film(servers[0], "cpu,cpu", _FILMS[name])
        print(outcome.report["layout"]["lanes"], "lanes", times_of_workers(outcome.report))
        return outcome.seconds

    _CLIP.clips(servers, [5])
    _CLIP.film(servers[0], "cpu,cpu", [81, 81])
    _against(name, lambda: _CLIP.clips(servers, _FILMS[name]), ours, repeats)


def export(name: str, servers: list[Server], repeats: int) -> None:
    def ceiling(frames: int = 161) -> float:
        with ThreadPoolExecutor() as threads:
            return 1 / sum(threads.map(lambda each: 1 / _export(each, frames, 128, "large", stock=True), servers))

    ceiling(5)
    _export(servers[0], 17, 128, "large")
    _against(name, ceiling, lambda: _export(servers[0], 161, 128, "large"), repeats)


def export_memory(name: str, servers: list[Server], _: int) -> None:
    """The peak of ComfyUI's process and its workers together, counting shared pages once."""
    host, peaks = psutil.Process(servers[0].process.pid), {}

    def used() -> float:
        return sum(process.memory_full_info().pss for process in (host, *host.children(recursive=True))) / 1e6

    _export(servers[0], 17, 128, "small", scale=1)
    for frames, scale in (81, 1), (809, 4):
        work = functools.partial(_export, servers[0], frames, 128, "small", scale=scale)
        peaks[f"{frames} frames at {scale}x"] = round(peak_during(work, used, 0.5)[0])
    Results("films").add(name, peak_megabytes=peaks)


if __name__ == "__main__":
    rows = {**dict.fromkeys(_FILMS, film), "export": export, "export's memory": export_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    import_comfy(os.environ["COMFYUI_DIR"], {"cpu": True})
    with tempfile.TemporaryDirectory() as base:
        models = Path(base, "models")
        random_models.save(random_models.wan(heads=2, layers=12), models / "diffusion_models" / _CLIP.model)
        for file, size in {"large": (4, 64, 8), "small": (4, 8, 1)}.items():
            random_models.save(frame_models.upscaler_weights(*size), models / "upscale_models" / f"{file}.safetensors")
        with (
            serve(Path(base, "a"), models, OMP_NUM_THREADS="1") as first,
            serve(Path(base, "b"), models, OMP_NUM_THREADS="1") as second,
        ):
            for row in args.rows:
                rows[row](row, [first, second], args.repeats)
