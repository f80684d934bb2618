"""The links between a pool's workers: which transports to try, and their timed, content-checked test."""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from sparsp_core.pool.devices import Device
from sparsp_core.pool.pool import Pool
from sparsp_core.worker.link_service import Connect, ProbeLink

LINK_SECONDS = 20
_TEST_BYTES = 24 << 20  # more than a ring holds
_LONE_LINK = 8e9  # a single worker has no link to time; this prices its offloading


class BadLinkError(Exception):
    pass


def _time_links(pool: Pool) -> list[float]:
    """Each worker's bytes per second to all the others."""
    if len(pool.everyone) == 1:
        return [_LONE_LINK]
    rates = []
    for sender in pool.everyone:
        readers = [worker for worker in pool.everyone if worker != sender]
        test = pool.submit([sender, *readers], ProbeLink(sender=sender, readers=readers, size=_TEST_BYTES, repeats=3))
        rate, *right = pool.wait(test, LINK_SECONDS)
        if not all(right):
            raise BadLinkError(f"wrong bytes arrived from {pool.devices[sender].name}")
        rates.append(rate)
    return rates


def _why_not_distributed(devices: Sequence[Device]) -> str | None:
    cards = [device for device in devices if device.index is not None]
    if len(devices) == 1:
        return "there is one worker"
    if not torch.distributed.is_available() or (cards and not torch.distributed.is_nccl_available()):
        return "this PyTorch has no NCCL"
    return "NCCL needs a different card for each worker" if cards and len(set(cards)) < len(devices) else None


def ways(devices: Sequence[Device], transport: str, notes: list[str]) -> list[str]:
    ways = ["shared", "unpinned"] if any(device.index is not None for device in devices) else ["shared"]
    peer_access = all(b.index in a.peers for a, b in itertools.permutations(devices, 2))
    obstacle = _why_not_distributed(devices)
    if transport == "distributed" and obstacle:
        notes.append(f"The shared transport is used, because {obstacle}.")
    wanted = transport == "distributed" or (transport == "auto" and peer_access)
    return ["distributed", *ways] if wanted and not obstacle else ways


def open_links(pool: Pool, way: str, forced: bool) -> tuple[str, list[float]]:
    shared = _time_links(pool)
    if way != "distributed":
        return way, shared
    with tempfile.TemporaryDirectory(prefix="sparsp-", ignore_cleanup_errors=True) as folder:
        store = str(Path(folder, "store"))
        pool.wait(pool.submit(pool.everyone, Connect(store=store, workers=len(pool.everyone))), LINK_SECONDS)
        direct = _time_links(pool)
    if forced or min(direct) > min(shared):
        return way, direct
    pool.call(pool.everyone, Connect(store=None, workers=0))
    return "shared", shared
