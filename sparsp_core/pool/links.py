"""The links between a pool's workers: which transports to try, and their timed, content-checked test."""

import itertools
import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from sparsp_core import remembered
from sparsp_core.pool.devices import Device
from sparsp_core.pool.pool import Pool
from sparsp_core.transport import wiring
from sparsp_core.worker.link_service import Connect, ProbeLink

LINK_SECONDS = 20  # for each two workers
_FAILED_SECONDS = 86400  # for which gloo is not tried again, since a firewall makes each try slow
_LONE_LINK = 8e9  # a single worker has no link to time
_SAME_LINK = 1.5  # a quick test within this ratio of the remembered rate confirms it; another slot would halve it


class BadLinkError(Exception):
    pass


def _patience(workers: Sequence[int]) -> float:
    return LINK_SECONDS * (len(workers) // 2)


def _probe(pool: Pool, workers: list[int], rounds: int) -> list[float]:
    """Each worker's bytes per second while all send to all, as they do in a layer, and so share the machine's RAM."""
    on_cards = any(pool.devices[worker].index is not None for worker in workers)
    slot = wiring.slot_bytes(len(workers))[0] if on_cards else wiring.SMALL_SLOT_BYTES
    # A message is larger than a slot, and together they are more than a ring holds.
    size, burst = slot * 5 // 4, math.ceil(wiring.SLOTS / (len(workers) - 1))
    test = ProbeLink(workers=workers, senders=workers, size=size, burst=burst, rounds=rounds)
    answers = pool.wait(pool.submit(workers, test), _patience(workers))
    if wrong := [sender for _, senders in answers for sender in senders]:
        raise BadLinkError(f"wrong bytes arrived from {pool.devices[wrong[0]].name}")
    return [size * burst * (len(workers) - 1) / seconds for seconds, _ in answers]


def _key(pool: Pool, workers: list[int], way: str) -> str:
    devices = [f"{pool.devices[worker].name} {pool.devices[worker].uuid}" for worker in workers]
    return f"link {way} {devices} torch {torch.__version__} slots {wiring.slot_bytes(len(devices))}"


def _recall(pool: Pool, workers: list[int], way: str) -> list[float] | None:
    rates = remembered.recall(_key(pool, workers, way))
    whole = isinstance(rates, list) and len(rates) == len(workers)
    return rates if whole and all(isinstance(rate, float) and rate > 0 for rate in rates) else None


def _rates(pool: Pool, workers: list[int], way: str) -> list[float]:
    """The content is checked at every start. Rates that this confirms are kept, so the same job gets the same plan.

    ComfyUI may be loading a model over the same link just then, so a slower link is believed only the second time.
    """
    quick, known = _probe(pool, workers, 2), _recall(pool, workers, way)  # the first round pays for fresh memory
    if known:
        ratios, doubt = (
            [now / before for now, before in zip(quick, known, strict=True)],
            f"{_key(pool, workers, way)} doubted",
        )
        slower = min(ratios) < 1 / _SAME_LINK
        changed = remembered.recall(doubt) is True if slower else max(ratios) > _SAME_LINK
        remembered.keep(doubt, slower and not changed)
        if not changed:
            return known
    rates = list(map(max, quick, _probe(pool, workers, 3)))
    remembered.keep(_key(pool, workers, way), rates)
    return rates


def _why_not_distributed(devices: Sequence[Device]) -> str | None:
    cards = [device for device in devices if device.index is not None]
    if len(devices) == 1:
        return "there is one worker"
    if not torch.distributed.is_available() or (cards and not torch.distributed.is_nccl_available()):
        return "this PyTorch has no NCCL"
    return "NCCL needs a different card for each worker" if cards and len(set(cards)) < len(devices) else None


def crossing_key(devices: Sequence[Device]) -> str:
    """For the time when gloo last failed between these devices' machines."""
    return f"crossing failed {sorted({device.machine.address for device in devices if device.machine})}"


def ways(devices: Sequence[Device], transport: str, notes: list[str]) -> list[str]:
    ways = ["shared", "unpinned"] if any(device.index is not None for device in devices) else ["shared"]
    if any(device.machine for device in devices):
        failed = remembered.recall(crossing_key(devices)) or 0
        tries = transport == "distributed" or (transport == "auto" and time.time() - failed > _FAILED_SECONDS)
        return ["distributed", *ways] if tries else ways
    peer_access = all(b.index in a.peers for a, b in itertools.permutations(devices, 2))
    obstacle = _why_not_distributed(devices)
    if transport == "distributed" and obstacle:
        notes.append(f"The shared transport is used, because {obstacle}.")
    wanted = transport == "distributed" or (transport == "auto" and peer_access)
    return ["distributed", *ways] if wanted and not obstacle else ways


def open_links(pool: Pool, way: str, forced: bool) -> tuple[str, list[float]]:
    """The transport that the pool uses from now on, and each worker's bytes per second."""
    if pool.sites or len(pool.everyone) == 1 or way != "distributed":  # then each machine's workers use its rings
        rings = "shared" if way == "distributed" else way
        each = (_rates(pool, own, rings) if len(own) > 1 else [_LONE_LINK] for own in pool.machines.values())
        return rings, [rate for rates in each for rate in rates]
    shared, known = _rates(pool, pool.everyone, "shared"), _recall(pool, pool.everyone, way)
    if not forced and known and min(known) * _SAME_LINK < min(shared):  # connecting takes seconds
        return "shared", shared
    with tempfile.TemporaryDirectory(prefix="sparsp-", ignore_cleanup_errors=True) as folder:
        store = str(Path(folder, "store"))
        pool.wait(
            pool.submit(pool.everyone, Connect(store=store, workers=len(pool.everyone))), _patience(pool.everyone)
        )
        direct = _rates(pool, pool.everyone, way)
    if forced or min(direct) > min(shared):
        return way, direct
    pool.call(pool.everyone, Connect(store=None, workers=0))
    return "shared", shared
