"""The links between a pool's workers: which transports to try, and their timed, content-checked test."""

import itertools
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from sparsp_core import remembered
from sparsp_core.pool.devices import Device
from sparsp_core.pool.pool import Pool
from sparsp_core.transport import wiring
from sparsp_core.worker.link_service import Connect, ProbeLink

LINK_SECONDS = 20  # for each two workers
_LONE_LINK = 8e9  # a single worker has no link to time
_SAME_LINK = 1.5  # a quick test within this ratio of the remembered rate confirms it; another slot would halve it


class BadLinkError(Exception):
    pass


def _patience(pool: Pool) -> float:
    return LINK_SECONDS * (len(pool.everyone) // 2)


def _probe(pool: Pool, rounds: int) -> list[float]:
    """Each worker's bytes per second while all send to all, as they do in a layer, and so share the machine's RAM."""
    workers = pool.everyone
    on_cards = any(device.index is not None for device in pool.devices)
    slot = wiring.slot_bytes(len(workers))[0] if on_cards else wiring.SMALL_SLOT_BYTES
    # A message is larger than a slot, and together they are more than a ring holds.
    size, burst = slot * 5 // 4, math.ceil(wiring.SLOTS / (len(workers) - 1))
    test = ProbeLink(workers=workers, senders=workers, size=size, burst=burst, rounds=rounds)
    answers = pool.wait(pool.submit(workers, test), _patience(pool))
    if wrong := [sender for _, senders in answers for sender in senders]:
        raise BadLinkError(f"wrong bytes arrived from {pool.devices[wrong[0]].name}")
    return [size * burst * (len(workers) - 1) / seconds for seconds, _ in answers]


def _key(pool: Pool, way: str) -> str:
    devices = [f"{device.name} {device.uuid}" for device in pool.devices]
    return f"link {way} {devices} torch {torch.__version__} slots {wiring.slot_bytes(len(devices))}"


def _recall(pool: Pool, way: str) -> list[float] | None:
    rates = remembered.recall(_key(pool, way))
    whole = isinstance(rates, list) and len(rates) == len(pool.everyone)
    return rates if whole and all(isinstance(rate, float) and rate > 0 for rate in rates) else None


def _rates(pool: Pool, way: str) -> list[float]:
    """The content is checked at every start. Rates that this confirms are kept, so the same job gets the same plan.

    ComfyUI may be loading a model over the same link just then, so a slower link is believed only the second time.
    """
    quick, known = _probe(pool, 2), _recall(pool, way)  # the first round pays for fresh memory
    if known:
        ratios, doubt = [now / before for now, before in zip(quick, known, strict=True)], f"{_key(pool, way)} doubted"
        slower = min(ratios) < 1 / _SAME_LINK
        changed = remembered.recall(doubt) is True if slower else max(ratios) > _SAME_LINK
        remembered.keep(doubt, slower and not changed)
        if not changed:
            return known
    rates = list(map(max, quick, _probe(pool, 3)))
    remembered.keep(_key(pool, way), rates)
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
    """The transport that the pool uses from now on, and each worker's bytes per second."""
    if len(pool.everyone) == 1:
        return way, [_LONE_LINK]
    if way != "distributed":
        return way, _rates(pool, way)
    shared, known = _rates(pool, "shared"), _recall(pool, way)
    if not forced and known and min(known) * _SAME_LINK < min(shared):  # connecting takes seconds
        return "shared", shared
    with tempfile.TemporaryDirectory(prefix="sparsp-", ignore_cleanup_errors=True) as folder:
        store = str(Path(folder, "store"))
        pool.wait(pool.submit(pool.everyone, Connect(store=store, workers=len(pool.everyone))), _patience(pool))
        direct = _rates(pool, way)
    if forced or min(direct) > min(shared):
        return way, direct
    pool.call(pool.everyone, Connect(store=None, workers=0))
    return "shared", shared
