"""The links between a pool's machines: opening gloo between their workers, and a timed, content-checked test."""

import itertools
import sys
import time
from collections.abc import Callable

import torch

from sparsp_core.errors import MachineLostError
from sparsp_core.plan.work import Route
from sparsp_core.pool.pool import Pool
from sparsp_core.worker.link_service import Cross, ProbeLink, Swallow

PATIENCE_SECONDS = 15
_FIRST_BYTES, _MOST_BYTES = 256 << 10, 64 << 20
_SPELL_SECONDS = 0.2

Routes = dict[frozenset[str], Route]  # by two machines' names. ComfyUI's own is ""


def cross(pool: Pool) -> bool:
    """Whether any two workers now have a crossing. Gloo speaks differently on Windows, and from version to version."""
    if not torch.distributed.is_available():
        return False
    kinds = {
        name: (site.versions["system"], site.versions["torch"].partition("+")[0]) for name, site in pool.sites.items()
    }
    kinds[""] = sys.platform, torch.__version__.partition("+")[0]
    binds: dict[int, dict[int, str]] = {}
    for (one, workers), (other, peers) in itertools.permutations(pool.machines.items(), 2):
        if kinds[one] == kinds[other]:
            address = pool.sites[one].addresses[1] if one else pool.sites[other].addresses[0]
            for worker in workers:
                binds.setdefault(worker, {}).update(dict.fromkeys(peers, address))
    if binds:
        pool.wait(pool.submit(binds, Cross(binds)), PATIENCE_SECONDS)
    return bool(binds)


def _route(seconds: Callable[[int], float]) -> Route:
    """From the time of a message there and its answer back, at several sizes."""
    trip, size = min(seconds(4) for _ in range(3)), _FIRST_BYTES
    while (taken := seconds(size)) < _SPELL_SECONDS and size < _MOST_BYTES:
        size = min(_MOST_BYTES, size * min(16, int(1.5 * _SPELL_SECONDS / taken) + 1))
    taken = min(taken, seconds(size))
    return Route(bytes=size / max(taken - trip, taken / 2), latency=trip / 2)


def _probe(pool: Pool, workers: list[int], senders: list[int], size: int) -> float:
    test = ProbeLink(workers=workers, senders=senders, size=size, burst=1, rounds=1)
    answers = pool.wait(pool.submit(workers, test), PATIENCE_SECONDS)
    for worker, (_, wrong) in zip(workers, answers, strict=True):
        if wrong:
            raise MachineLostError(
                pool.devices[max(worker, *wrong)].place, "failed its link's test: bytes arrived wrong."
            )
    return answers[workers.index(senders[0])][0]


def _between(pool: Pool, first: int, second: int) -> Route:
    """The slower direction."""
    return _route(lambda size: max(_probe(pool, [first, second], [sender], size) for sender in (first, second)))


def _from_host(pool: Pool, worker: int) -> Route:
    def seconds(size: int) -> float:
        request, began = Swallow(torch.zeros(size, dtype=torch.uint8)), time.perf_counter()
        pool.wait(pool.submit([worker], request), PATIENCE_SECONDS)
        return time.perf_counter() - began

    return _route(seconds)


def measure(pool: Pool) -> Routes:
    """A machine's devices share its network card, so one pair of them stands for all."""
    routes, machines = {}, pool.machines
    for one, other in itertools.combinations(["", *pool.sites], 2):
        try:
            there = machines[other][0]
            route = _between(pool, machines[one][0], there) if one in machines else _from_host(pool, there)
        except TimeoutError as error:
            raise MachineLostError(other, f"failed its link's test: {error}.") from None
        routes[frozenset((one, other))] = route
    if len(pool.everyone) > 2:
        _probe(pool, pool.everyone, pool.everyone, 4096)
    return routes
