"""Starts a pool: checks and times its links, with a fallback, and measures its devices."""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from sparsp_core import disk_cache
from sparsp_core.errors import MachineLostError, WorkerError, WorkerLostError, WorkerMemoryError
from sparsp_core.planner.work import RATES, Card
from sparsp_core.pool import links
from sparsp_core.pool.devices import Device
from sparsp_core.pool.links import Routes
from sparsp_core.pool.pool import Pool
from sparsp_core.pool.process import START_SECONDS
from sparsp_core.pool.requests import MeasureMemory, MeasureSpeeds, Reset, ShareMemory

_UNEVEN = 0.15
_PATIENCE_SECONDS = (1, 3, 10)  # it grows, since a layout may be uneven by nature and each probe takes a second


def _uneven(values: Sequence[float]) -> bool:
    return min(values) < (1 - _UNEVEN) * max(values)


class Speeds:
    """The workers' cached speeds, measured at first use, since ComfyUI may be busy on a card as the pool starts."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._patience = pool, list(_PATIENCE_SECONDS)
        self._keys = [
            f"speeds {device.place}{device.uuid or 'cpu'} "
            f"{pool.devices[:worker].count(device)} of {pool.devices.count(device)} "
            f"{pool.threads} threads {pool.service} torch {torch.__version__}"
            for worker, device in enumerate(pool.devices)
        ]
        self._known: list[Any] = [disk_cache.load(key) for key in self._keys]

    @property
    def by_worker(self) -> list[dict[str, Any]]:
        if not all(self._known):
            self._measure()
        return self._known

    def _measure(self) -> None:
        """Measures every worker's speeds. If they are uneven, it takes each one's best of two tries."""
        found = self._pool.call(self._pool.everyone, MeasureSpeeds())
        if any(_uneven([speeds[rate] for speeds in found]) for rate in RATES):
            second = self._pool.call(self._pool.everyone, MeasureSpeeds())
            found = [a | {rate: max(a[rate], b[rate]) for rate in RATES} for a, b in zip(found, second, strict=True)]
        self._known = found
        for key, speeds in zip(self._keys, found, strict=True):
            disk_cache.store(key, speeds)

    def review(self, busy_seconds: Sequence[float]) -> None:
        """Measures the speeds again after a run that kept the workers busy for unequal times."""
        if _uneven(busy_seconds) and max(busy_seconds) - min(busy_seconds) > self._patience[0]:
            self._patience = self._patience[1:] or self._patience
            self._measure()


@dataclass(kw_only=True)
class Started:
    """A running pool, with its transport and what was measured of its links and devices."""

    pool: Pool
    transport: str
    speeds: Speeds
    links: list[dict[str, Any]]
    notes: list[str]
    routes: Routes = field(default_factory=dict)

    def cards(self, reserve: int = 0) -> list[Card]:
        """Returns each worker's device for the planner, with the memory that it has at this moment.

        Workers on one device share its memory, less a `reserve` on a card. Each is capped at its share, because all of
        them would otherwise count the same free memory as theirs.
        """
        pool, cards = self.pool, []
        memories = pool.call(pool.everyone, MeasureMemory())
        for worker, (device, own) in enumerate(zip(pool.devices, memories, strict=True)):
            held = [theirs.held for other, theirs in zip(pool.devices, memories, strict=True) if other == device]
            memory = (own.free + sum(held) - (0 if device.index is None else reserve)) // len(held)
            if len(held) > 1 and device.index is not None:
                pool.call([worker], ShareMemory((own.free + sum(held)) // len(held)))
            measured = self.links[worker] | self.speeds.by_worker[worker]
            reached = {max(ends - {device.place}): route for ends, route in self.routes.items() if device.place in ends}
            measured |= {"machine": device.place, "routes": reached}
            cards.append(Card(name=device.name, memory=memory, overhead=own.overhead, **measured))
        return cards


def _ready(make: Callable[..., Pool], check: Callable[[], None], note: Callable[[str], None]) -> Pool:
    """Returns a pool whose workers all answer. A start that stands still is tried again, with more patience."""
    for seconds in START_SECONDS:
        pool = make(start_seconds=seconds)
        try:
            pool.check = check
            pool.call(pool.everyone, Reset())
            break
        except BaseException as error:
            pool.close()
            if not pool.stalled or seconds == START_SECONDS[-1]:
                raise
            note(f"{str(error).splitlines()[0]} The workers were started again.")
    return pool


def start(
    devices: Sequence[Device],
    transport: str,
    service: str,
    setup: dict[str, Any],
    check: Callable[[], None],
    say: Callable[[str], None] = lambda _: None,
) -> Started:
    notes: list[str] = []
    failure = WorkerError

    def note(text: str) -> None:
        notes.append(text)
        logging.warning("SparSP: %s", text)
        say(text)

    for way in links.ways(devices, transport, notes):
        pool = _ready(functools.partial(Pool, devices, service, setup, pin=way != "unpinned"), check, note)
        try:
            try:
                used, rates = links.open_links(pool, way, transport == "distributed")
                used = way if pool.remotes and way == "distributed" and links.cross(pool) else used
                between = links.measure(pool) if pool.remotes else {}
            except WorkerMemoryError:
                raise  # the link is not to blame
            except (TimeoutError, WorkerError, links.BadLinkError) as error:
                pool.close()  # a stalled transfer cannot be taken back
                if pool.remotes and way == "distributed":
                    disk_cache.store(links.crossing_key(devices), time.time())
                elif isinstance(error, MachineLostError):
                    raise
                note(f"The {way} transport failed its test ({error}).")
                failure = WorkerLostError if isinstance(error, TimeoutError | WorkerLostError) else WorkerError
                continue
            speeds = Speeds(pool)
        except BaseException:
            pool.close()
            raise
        measured = [
            {"link_bytes": rate, "copies_compete": device.index is None}
            for device, rate in zip(devices, rates, strict=True)
        ]
        return Started(pool=pool, transport=used, speeds=speeds, links=measured, notes=notes, routes=between)
    raise failure(f"No link between the workers works. {' '.join(notes)} Try fewer devices.")
