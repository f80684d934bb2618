"""Starting a pool: its links are checked and timed, with a fallback, and its devices measured."""

import itertools
import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sparsp_core.errors import WorkerError
from sparsp_core.plan.work import Card
from sparsp_core.pool.devices import Device
from sparsp_core.pool.pool import Pool
from sparsp_core.pool.speeds import Speeds

LINK_SECONDS = 20
_TEST_BYTES = 24 << 20  # more than a ring holds
_LONE_LINK = 8e9  # a single worker has no link to time; this prices its offloading


class _BadLinkError(Exception):
    pass


@dataclass(kw_only=True)
class Started:
    pool: Pool
    transport: str
    speeds: Speeds
    links: list[dict[str, Any]]
    notes: list[str]

    def cards(self, reserve: int = 0) -> list[Card]:
        """The devices as they are now. Workers on one device share its memory, less a `reserve` on a card."""
        pool, cards = self.pool, []
        memories = pool.call(pool.everyone, "memory")
        for worker, (device, (free, _)) in enumerate(zip(pool.devices, memories, strict=True)):
            held = [bytes_ for other, (_, bytes_) in zip(pool.devices, memories, strict=True) if other == device]
            memory = (free + sum(held) - (0 if device.index is None else reserve)) // len(held)
            cards.append(Card(name=device.name, memory=memory, **self.links[worker], **self.speeds.by_worker[worker]))
        return cards


def _time_links(pool: Pool) -> list[float]:
    """Each worker's bytes per second to all the others."""
    if len(pool.everyone) == 1:
        return [_LONE_LINK]
    rates = []
    for sender in pool.everyone:
        readers = [worker for worker in pool.everyone if worker != sender]
        test = pool.submit([sender, *readers], "test_link", sender=sender, readers=readers, size=_TEST_BYTES, repeats=3)
        rate, *right = pool.wait(test, LINK_SECONDS)
        if not all(right):
            raise _BadLinkError(f"wrong bytes arrived from {pool.devices[sender].name}")
        rates.append(rate)
    return rates


def _why_not_distributed(devices: Sequence[Device]) -> str | None:
    cards = [device for device in devices if device.index is not None]
    if len(devices) == 1:
        return "there is one worker"
    if not torch.distributed.is_available() or (cards and not torch.distributed.is_nccl_available()):
        return "this PyTorch has no NCCL"
    return "NCCL needs a different card for each worker" if cards and len(set(cards)) < len(devices) else None


def _ways(devices: Sequence[Device], transport: str, notes: list[str]) -> list[str]:
    ways = ["shared", "unpinned"] if any(device.index is not None for device in devices) else ["shared"]
    peer_access = all(b.index in a.peers for a, b in itertools.permutations(devices, 2))
    obstacle = _why_not_distributed(devices)
    if transport == "distributed" and obstacle:
        notes.append(f"The shared transport is used, because {obstacle}.")
    wanted = transport == "distributed" or (transport == "auto" and peer_access)
    return ["distributed", *ways] if wanted and not obstacle else ways


def _open_links(pool: Pool, way: str, forced: bool) -> tuple[str, list[float]]:
    shared = _time_links(pool)
    if way != "distributed":
        return way, shared
    with tempfile.TemporaryDirectory(prefix="sparsp-", ignore_cleanup_errors=True) as folder:
        store = str(Path(folder, "store"))
        pool.wait(pool.submit(pool.everyone, "connect", store=store, workers=len(pool.everyone)), LINK_SECONDS)
        direct = _time_links(pool)
    if forced or min(direct) > min(shared):
        return way, direct
    pool.call(pool.everyone, "connect", store=None, workers=0)
    return "shared", shared


def start(
    devices: Sequence[Device], transport: str, service: str, setup: dict[str, Any], check: Callable[[], None]
) -> Started:
    notes: list[str] = []
    for way in _ways(devices, transport, notes):
        pool = Pool(devices, service, setup, pin=way != "unpinned")
        try:
            pool.check = check
            pool.call(pool.everyone, "reset")
            try:
                used, rates = _open_links(pool, way, transport == "distributed")
            except (TimeoutError, WorkerError, _BadLinkError) as error:
                pool.close()  # a stalled transfer cannot be taken back
                notes.append(f"The {way} transport failed its test ({error}).")
                logging.warning("SparSP: %s", notes[-1])
                continue
            speeds = Speeds(pool)
        except BaseException:
            pool.close()
            raise
        links = [
            {"link_bytes": rate, "copies_compete": device.index is None}
            for device, rate in zip(devices, rates, strict=True)
        ]
        return Started(pool=pool, transport=used, speeds=speeds, links=links, notes=notes)
    raise WorkerError(f"No link between the workers works. {' '.join(notes)} Try fewer devices.")
