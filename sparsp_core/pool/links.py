"""Chooses the transports to try between a pool's workers and machines, checks their content and times them."""

import itertools
import math
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from sparsp_core import disk_cache
from sparsp_core.errors import MachineLostError
from sparsp_core.planner.work import Route
from sparsp_core.pool.devices import Device
from sparsp_core.pool.pool import Pool
from sparsp_core.pool.requests import Connect, Cross, LinkPayload, ProbeLink
from sparsp_core.transport import wiring

LINK_SECONDS = 20  # for each two workers
_FAILED_SECONDS = 86400  # for which gloo is not tried again, since a firewall makes each try slow
_LONE_LINK = 8e9  # a single worker has no link to time
_SAME_LINK = 1.5  # a quick test within this ratio of the remembered rate confirms it; another slot would halve it


class BadLinkError(Exception):
    pass


def _patience(workers: Sequence[int]) -> float:
    return LINK_SECONDS * (len(workers) // 2)


def _probe(pool: Pool, workers: list[int], rounds: int) -> list[float]:
    """Measures each worker's bytes per second while all send to all, as in a layer, and so compete for RAM."""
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
    rates = disk_cache.load(_key(pool, workers, way))
    whole = isinstance(rates, list) and len(rates) == len(workers)
    return rates if whole and all(isinstance(rate, float) and rate > 0 for rate in rates) else None


def _rates(pool: Pool, workers: list[int], way: str) -> list[float]:
    """Checks the links and returns their rates: the cached ones if a quick test agrees, so that a job keeps its plan.

    ComfyUI may be loading a model over the same link just then, so a slower link is believed only the second time.
    """
    quick, known = _probe(pool, workers, 2), _recall(pool, workers, way)  # the first round pays for fresh memory
    if known:
        ratios, doubt = (
            [now / before for now, before in zip(quick, known, strict=True)],
            f"{_key(pool, workers, way)} doubted",
        )
        slower = min(ratios) < 1 / _SAME_LINK
        changed = disk_cache.load(doubt) is True if slower else max(ratios) > _SAME_LINK
        disk_cache.store(doubt, slower and not changed)
        if not changed:
            return known
    rates = list(map(max, quick, _probe(pool, workers, 3)))
    disk_cache.store(_key(pool, workers, way), rates)
    return rates


def _why_not_distributed(devices: Sequence[Device]) -> str | None:
    cards = [device for device in devices if device.index is not None]
    if len(devices) == 1:
        return "there is one worker"
    if not torch.distributed.is_available() or (cards and not torch.distributed.is_nccl_available()):
        return "this PyTorch has no NCCL"
    return "NCCL needs a different card for each worker" if cards and len(set(cards)) < len(devices) else None


def crossing_key(devices: Sequence[Device]) -> str:
    """Returns the disk cache's key for the time when gloo last failed between these devices' machines."""
    return f"crossing failed {sorted({device.machine.address for device in devices if device.machine})}"


def ways(devices: Sequence[Device], transport: str, notes: list[str]) -> list[str]:
    ways = ["shared", "unpinned"] if any(device.index is not None for device in devices) else ["shared"]
    if any(device.machine for device in devices):
        failed = disk_cache.load(crossing_key(devices)) or 0
        tries = transport == "distributed" or (transport == "auto" and time.time() - failed > _FAILED_SECONDS)
        return ["distributed", *ways] if tries else ways
    peer_access = all(b.index in a.peers for a, b in itertools.permutations(devices, 2))
    obstacle = _why_not_distributed(devices)
    if transport == "distributed" and obstacle:
        notes.append(f"The shared transport is used, because {obstacle}.")
    wanted = transport == "distributed" or (transport == "auto" and peer_access)
    return ["distributed", *ways] if wanted and not obstacle else ways


def open_links(pool: Pool, way: str, forced: bool) -> tuple[str, list[float]]:
    """Tests and opens the links. Returns the transport that the pool uses, and each worker's bytes per second."""
    if pool.remotes or len(pool.everyone) == 1 or way != "distributed":  # then each machine's workers use its rings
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


PATIENCE_SECONDS = 15
_FIRST_BYTES, _MOST_BYTES = 256 << 10, 64 << 20
_SPELL_SECONDS = 0.2

Routes = dict[frozenset[str], Route]  # by two machines' names. ComfyUI's own is ""


def cross(pool: Pool) -> bool:
    """Opens direct gloo links between workers on different machines, and returns whether there are any.

    Both machines need the same system and torch version, since gloo's protocol differs between them.
    """
    if not torch.distributed.is_available():
        return False
    kinds = {
        name: (remote.versions["system"], remote.versions["torch"].partition("+")[0])
        for name, remote in pool.remotes.items()
    }
    kinds[""] = sys.platform, torch.__version__.partition("+")[0]
    binds: dict[int, dict[int, str]] = {}
    for (one, workers), (other, peers) in itertools.permutations(pool.machines.items(), 2):
        if kinds[one] == kinds[other]:
            address = pool.remotes[one].addresses[1] if one else pool.remotes[other].addresses[0]
            for worker in workers:
                binds.setdefault(worker, {}).update(dict.fromkeys(peers, address))
    if binds:
        pool.wait(pool.submit(binds, Cross(binds)), PATIENCE_SECONDS)
    return bool(binds)


def _route(seconds: Callable[[int], float]) -> Route:
    """Estimates a route's rate and latency from the round trips of messages of several sizes."""
    trip, size = min(seconds(4) for _ in range(3)), _FIRST_BYTES
    while (taken := seconds(size)) < _SPELL_SECONDS and size < _MOST_BYTES:
        size = min(_MOST_BYTES, size * min(16, int(1.5 * _SPELL_SECONDS / taken) + 1))
    taken = min(taken, seconds(size))
    return Route(bytes=size / max(taken - trip, taken / 2), latency=trip / 2)


def _probe_seconds(pool: Pool, workers: list[int], senders: list[int], size: int) -> float:
    test = ProbeLink(workers=workers, senders=senders, size=size, burst=1, rounds=1)
    answers = pool.wait(pool.submit(workers, test), PATIENCE_SECONDS)
    for worker, (_, wrong) in zip(workers, answers, strict=True):
        if wrong:
            raise MachineLostError(
                pool.devices[max(worker, *wrong)].place, "failed its link's test: bytes arrived wrong."
            )
    return answers[workers.index(senders[0])][0]


def _between(pool: Pool, first: int, second: int) -> Route:
    """Measures the route between two workers, in its slower direction."""
    return _route(lambda size: max(_probe_seconds(pool, [first, second], [sender], size) for sender in (first, second)))


def _from_host(pool: Pool, worker: int) -> Route:
    def seconds(size: int) -> float:
        request, began = LinkPayload(torch.zeros(size, dtype=torch.uint8)), time.perf_counter()
        pool.wait(pool.submit([worker], request), PATIENCE_SECONDS)
        return time.perf_counter() - began

    return _route(seconds)


def measure(pool: Pool) -> Routes:
    """Measures the route between each two machines. Their devices share a network card, so one pair stands for all."""
    routes, machines = {}, pool.machines
    for one, other in itertools.combinations(["", *pool.remotes], 2):
        try:
            there = machines[other][0]
            route = _between(pool, machines[one][0], there) if one in machines else _from_host(pool, there)
        except TimeoutError as error:
            raise MachineLostError(other, f"failed its link's test: {error}.") from None
        routes[frozenset((one, other))] = route
    if len(pool.everyone) > 2:
        _probe_seconds(pool, pool.everyone, pool.everyone, 4096)
    return routes
