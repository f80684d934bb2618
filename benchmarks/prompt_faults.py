"""A prompt of two samplers on a real server, with one fault at a seeded moment of each phase. `scale` runs it.

It needs a mount namespace of its own, since the disk that it fills is a small tmpfs.
"""

import asyncio
import collections
import contextlib
import itertools
import random
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.common import Results
from benchmarks.jobs import serve
from sparsp_core.cli.client import Client, ServerError, session
from sparsp_core.video import mp4
from testkit.graph import Graph
from testkit.server import Server
from testkit.submit import submit

_BLOCKS, _FULL_SECONDS = 6, 4
_FIRST, _SECOND = "8", "9"


def _status(node: str, phase: str) -> Callable[[str, dict[str, Any]], bool]:
    return lambda kind, data: kind == "sparsp.status" and (data["node"], data["phase"]) == (node, phase)


_PHASES = {  # the event that begins each, and about how many seconds it lasts
    "start": (_status(_FIRST, "starting"), 4.0),
    "first sampler": (_status(_FIRST, "sampling"), 1.0),
    "between the samplers": (_status(_FIRST, "done"), 0.1),
    "second sampler": (_status(_SECOND, "sampling"), 1.0),
    "decoding": (lambda kind, data: kind == "sparsp.block" and data["index"] == 1, 0.3),
    "final write": (lambda kind, data: kind == "sparsp.block" and data["index"] == _BLOCKS - 1, 0.01),
}


def _graph(server: Server) -> Graph:
    graph = Graph(server.request("/object_info"))
    model = graph.add("UNETLoader", unet_name="sparsp_toy_wan.safetensors")
    vae, text = graph.add("VAELoader", vae_name="sparsp_toy_vae.safetensors"), graph.add("SparSPToyPrompt")
    latent = graph.add("EmptyHunyuanLatentVideo", width=64, height=64, length=101)
    shared: dict[str, Any] = {"model": model, "positive": text, "negative": text[1], "steps": 4, "cfg": 1.0}
    shared["pool"] = graph.add("SparSPPool", devices="cpu,cpu", stages=2)
    blend, chain = (
        graph.add("SparSPBlocks", context_mode=m, block_latents=4, context_latents=2) for m in ("blend", "chain")
    )
    first = graph.add("SparSPSampler", **shared, blocks=blend, latent_image=latent)
    second = graph.add("SparSPSampler", **shared, blocks=chain, latent_image=first, vae=vae, denoise=0.6)
    assert (first.node, second.node) == (_FIRST, _SECOND)
    return graph


class _Run:
    def __init__(self, server: Server, disk: Path) -> None:
        self._server, self._disk, self._ended = server, disk, threading.Event()
        self._writes: dict[tuple[str, ...], set[int]] = collections.defaultdict(set)

    def kill(self) -> None:
        self._server.process.kill()

    def fill(self) -> None:
        with contextlib.suppress(OSError), (self._disk / "ballast").open("wb", 0) as file:
            while True:
                file.write(bytes(1 << 20))
        time.sleep(_FULL_SECONDS)
        (self._disk / "ballast").unlink()

    def freeze(self) -> None:
        while not (workers := psutil.Process(self._server.process.pid).children()):
            time.sleep(0.01)
        workers[0].suspend()

    def _watch_blocks(self) -> None:
        while not self._ended.wait(0.02):
            with contextlib.suppress(OSError):
                for path in self._disk.glob("user/__sparsp/journals/*/block-*"):
                    self._writes[path.parts[-2:]].add(path.stat().st_mtime_ns)

    async def _resume(self, job: str) -> None:
        async with session() as http:
            async for _ in Client(http, self._server.address).resume(job):
                pass

    def through(self, graph: Graph, fault: str, phase: str, share: float) -> dict[str, int]:
        """Queue the prompt, and go on after the fault as a user would."""
        (begins, seconds), server, again = _PHASES[phase], self._server, False
        timer = threading.Timer(share * seconds, getattr(self, fault))

        def watch(kind: str, data: dict[str, Any]) -> None:
            if begins(kind, data) and timer.ident is None:
                timer.start()

        threading.Thread(target=self._watch_blocks).start()
        try:
            try:
                submit(server, graph, watch)
            except ServerError:
                again = True
            timer.join()
            if fault == "kill":
                server.restart()
            if again and (jobs := server.request("/sparsp/jobs")):
                asyncio.run(self._resume(jobs[0]["id"]))
            elif again and not list(self._disk.glob("output/video/*.mp4")):
                submit(server, graph)
        finally:
            self._ended.set()
        return {"queued_again": again, "blocks_sampled_twice": sum(len(times) > 1 for times in self._writes.values())}


def _take_video(disk: Path) -> Any:
    videos = sorted(disk.glob("output/video/*.mp4"))
    planes = np.array(mp4.read_planes(videos[-1]))
    for path in videos:
        path.unlink()
    return planes


def _start_afresh(server: Server) -> None:
    """With no worker, no job, and nothing in ComfyUI's cache."""
    for job in server.request("/sparsp/jobs"):
        server.request("/sparsp/jobs/discard", job)
    for _ in range(3):  # ComfyUI sleeps through a request that comes while it collects garbage
        server.request("/free", {"free_memory": True})
        time.sleep(0.5)
    server.free(lambda: not psutil.Process(server.process.pid).children())


def main(results: Results) -> None:
    dice, totals = random.Random(0), collections.Counter[str]()
    with tempfile.TemporaryDirectory() as base, contextlib.ExitStack() as stack:
        (disk := Path(base, "disk")).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", disk], check=True)
        stack.callback(lambda: subprocess.run(["umount", "--lazy", disk], check=False))
        for folder in disk / "user", disk / "output", Path(base, "models"):
            folder.mkdir()
        flags = [
            "--cpu",
            f"--user-directory={disk / 'user'}",
            f"--output-directory={disk / 'output'}",
            f"--temp-directory={disk}",
        ]
        server = stack.enter_context(serve(Path(base, "comfy"), Path(base, "models"), flags, OMP_NUM_THREADS="1"))
        submit(server, graph := _graph(server))
        expected = _take_video(disk)
        for fault, phase in itertools.product(("fill", "kill", "freeze"), _PHASES):
            _start_afresh(server)
            counts = _Run(server, disk).through(graph, fault, phase, dice.random())
            counts["wrong"] = not np.array_equal(_take_video(disk), expected)
            results.add(f"{fault}, {phase}", **counts)
            totals.update(counts, runs=1)
    results.add("prompts of two samplers", **totals)


if __name__ == "__main__":
    main(Results("scale"))
