"""Two machines against stock on one device, in network namespaces joined by a throttled cable. It needs Linux.

The cable's rate is chosen so that handing a window over takes the same share of its compute as for Wan 14B at 480p on
RTX 4090s: as hidden states between stages, or as latents to a guidance branch. `predicted` is the simulator's word on
those cards themselves.
"""

import argparse
import collections
import contextlib
import dataclasses
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import Results, interleaved, speed_up, timed
from benchmarks.jobs import WINDOW, Job, free, serve
from sparsp_core.bootstrap import import_comfy
from sparsp_core.cli.plan import describe, parse_machines
from sparsp_core.planner import planner
from sparsp_core.planner.blocks import BlockSettings
from sparsp_core.planner.profiles import MODELS
from sparsp_core.planner.work import Work
from sparsp_core.transport.crossing import PIECE_BYTES
from sparsp_core.transport.sealing import Sealer
from testkit import random_models
from testkit.machines import Served, listing
from testkit.server import Server, link

_HERE, _THERE, _INSIDE = "10.77.0.1", "10.77.0.2", "--inside-namespace"
_WIDTH, _LATENT_BYTES = 256, 16 * 2 * 2 * 4  # of one token
_CLIP = Job(model="wan.safetensors", width=192, height=160, text_tokens=8)
_FILM = "six shots, 0.1"
_ROWS = {  # the job, and Gbit/s
    "1025 frames, 2.5": (dataclasses.replace(_CLIP, frames=1025), "2.5"),
    "guided clip, 2.5": (dataclasses.replace(_CLIP, cfg=5), "2.5"),
    "1025 frames, 1": (dataclasses.replace(_CLIP, frames=1025), "1"),
    "unguided clip, 1": (_CLIP, "1"),
}


def _real(frames: int, steps: int, cfg: float) -> Work:
    return describe(MODELS["wan-14b"], (832, 480), frames, steps, cfg, BlockSettings())


def _seconds(work: Work, cards: str, network: str = "1") -> float:
    return planner.choose(
        work, parse_machines(cards, network=network), planner.Constraints(may_drop_cards=True)
    ).seconds


def predicted(results: Results) -> None:
    for frames, steps, cfg in (81, 4, 1), (81, 50, 5), (1025, 4, 1), (1025, 50, 5):
        work = _real(frames, steps, cfg)
        alone, figures = _seconds(work, "4090"), {}
        for each, machines in (1, 2), (8, 1), (8, 2), (8, 4):
            cards = "/".join([f"{each}x4090"] * machines)
            figures[cards] = [round(alone / _seconds(work, cards, network), 1) for network in ("1", "2.5", "10")]
        results.add(f"predicted, {frames} frames, {steps} steps", **figures)


def sealing(results: Results) -> None:
    """One core's rate at each end, on a hidden state of Wan 14B at 480p, against a plain copy of it."""
    sent, got = torch.randint(256, (2, 335_000_000), dtype=torch.uint8)
    pieces, places, key = sent.split(PIECE_BYTES), got.split(PIECE_BYTES), os.urandom(32)
    sealer = Sealer(key, 0, 1)
    sealed = [sealer.seal(piece) for piece in pieces]
    torch.set_num_threads(1)
    ways: dict[str, Callable[[], object]] = {
        "copy": lambda: got.copy_(sent),
        "seal": lambda: collections.deque(map(sealer.seal, pieces), 0),
        "open": lambda: collections.deque(map(Sealer(key, 0, 1).open, sealed, places), 0),
    }
    rates = {name: round(8e-9 * sent.nbytes / min(timed(way) for _ in range(5)), 1) for name, way in ways.items()}
    results.add("sealing, Gbit/s", **rates)


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def _second_namespace() -> Iterator[str]:
    """It gives the words that run a command there."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        while Path(f"/proc/{holder.pid}/ns/net").readlink() == Path("/proc/self/ns/net").readlink():
            time.sleep(0.01)
        there = f"nsenter --target {holder.pid} --net"
        _run(f"ip link add name cable type veth peer name cable netns {holder.pid}")
        for inside, address in ("", _HERE), (there, _THERE):
            for command in f"address add {address}/24 dev cable", "link set cable up", "link set lo up":
                _run(f"{inside} ip {command}")
        yield there


def _limit(there: str, bytes_per_second: float) -> None:
    for inside in "", there:
        _run(f"{inside} tc qdisc replace dev cable root tbf rate {8 * bytes_per_second:.0f}bit burst 16k latency 200ms")


def _throttle(there: str, clip_seconds: float, network: str, guided: bool) -> float:
    """It gives the cable's bytes per second. The throttle counts packets' headers, as a real cable's rate does."""
    real = _real(81, 1, 1)
    real_bytes, our_bytes = (_LATENT_BYTES, _LATENT_BYTES) if guided else (real.network.width * 2, _WIDTH * 4)
    share = WINDOW * real.area * real_bytes / (float(network) * 1e9 / 8) / _seconds(real, "4090")
    rate = WINDOW * (_CLIP.width // 16) * (_CLIP.height // 16) * our_bytes / (share * clip_seconds / _CLIP.steps)
    _limit(there, rate)
    return rate


def _film(server: Server, there: str, repeats: int, results: Results) -> None:
    """Six shots over a cable of a real 100 Mbit/s, against two stock processes."""
    job, lengths, reports = dataclasses.replace(_CLIP, width=256, height=192), [81] * 6, []
    free(server)
    job.film(server, "cpu,attic:0", lengths)  # the weights travel
    free(server)
    _limit(there, 100e6 / 8)
    job.film(server, "cpu,attic:0", lengths[:2])

    def ours() -> float:
        reports.append((outcome := job.film(server, "auto", lengths)).report)
        return outcome.seconds

    with serve(server.base.with_name("other"), server.base / "models", OMP_NUM_THREADS="1") as other:
        job.clips([server, other], lengths[:1])
        seconds = interleaved({"two": lambda: job.clips([server, other], lengths), "pool": ours}, repeats)
    figures = {key: reports[-1][key] for key in ("layout", "machines", "workers", "notes")}
    results.add(_FILM, of_ceiling=speed_up(seconds["two"], seconds["pool"]), seconds=seconds, **figures)


def _compare(server: Server, there: str, name: str, repeats: int, results: Results) -> None:
    job, network = _ROWS[name]
    free(server)  # a pool times its network when it starts
    rate = _throttle(there, min(_CLIP.stock(server).seconds for _ in range(2)), network, job.cfg != 1)
    dataclasses.replace(job, frames=min(job.frames, 193)).ours(server, "cpu,attic:0")  # the weights travel
    reports = []

    def ours() -> float:
        reports.append((outcome := job.ours(server, "auto")).report)
        return outcome.seconds

    seconds = interleaved({"stock": lambda: job.stock(server).seconds, "pool": ours}, repeats)
    figures = {key: reports[-1][key] for key in ("layout", "machines", "workers", "notes")}
    results.add(name, speed_up=speed_up(seconds["stock"], seconds["pool"]), cable_bytes=round(rate), **figures)


def emulated(rows: list[str], repeats: int, results: Results) -> None:
    import_comfy(os.environ["COMFYUI_DIR"], {"cpu": True})
    with tempfile.TemporaryDirectory() as base, _second_namespace() as there:
        models = Path(base, "models")
        random_models.save(random_models.wan(heads=_WIDTH // 128, layers=12), models / "diffusion_models" / _CLIP.model)
        for name in "cryptography", "_cffi_backend":  # the scripts keep them with their tools, as they do cloudpickle
            spec: Any = importlib.util.find_spec(name)
            place = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            link(Path(base, "here", "packages", place.name), place)
        attic = Served(Path(base, "attic"), host=_THERE, inside=there.split(), OMP_NUM_THREADS="1")
        with (
            contextlib.closing(attic),
            listing(Path(base, "machines.json"), {"attic": attic.entry}),
            serve(Path(base, "here"), models, OMP_NUM_THREADS="1") as server,
        ):
            for name in rows:
                if name == _FILM:
                    _film(server, there, repeats, results)
                else:
                    _compare(server, there, name, repeats, results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=(every := [*_ROWS, _FILM, "predicted", "sealing"]), default=every)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(_INSIDE, action="store_true", help=argparse.SUPPRESS)
    args, found = parser.parse_args(), Results("machines")
    cabled = [row for row in args.rows if row in (*_ROWS, _FILM)]
    if args.inside_namespace:
        emulated(cabled, args.repeats, found)
        sys.exit()
    if "predicted" in args.rows:
        predicted(found)
    if "sealing" in args.rows:
        sealing(found)
    if cabled:  # the machine's own network is never touched
        sys.exit(
            subprocess.run(["unshare", "--map-root-user", "--net", *sys.orig_argv, _INSIDE], check=False).returncode
        )
