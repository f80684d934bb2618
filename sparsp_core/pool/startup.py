"""Starting a pool: its links are checked and timed, with a fallback, and its devices measured."""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparsp_core import remembered
from sparsp_core.errors import MachineLostError, WorkerError, WorkerLostError, WorkerMemoryError
from sparsp_core.plan.work import Card
from sparsp_core.pool import routes
from sparsp_core.pool.devices import Device
from sparsp_core.pool.links import BadLinkError, crossing_key, open_links, ways
from sparsp_core.pool.pool import Pool
from sparsp_core.pool.process import START_SECONDS
from sparsp_core.pool.protocol import Reset
from sparsp_core.pool.routes import Routes
from sparsp_core.pool.speeds import Speeds
from sparsp_core.worker.service import MeasureMemory, ShareMemory


@dataclass(kw_only=True)
class Started:
    pool: Pool
    transport: str
    speeds: Speeds
    links: list[dict[str, Any]]
    notes: list[str]
    routes: Routes = field(default_factory=dict)

    def cards(self, reserve: int = 0) -> list[Card]:
        """The devices as they are now. Workers on one device share its memory, less a `reserve` on a card.

        Each is held to its share from now on, because all of them would otherwise count the same free memory as theirs.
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
    """A pool whose workers all answer. A start that stands still is tried again, with more patience."""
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

    for way in ways(devices, transport, notes):
        pool = _ready(functools.partial(Pool, devices, service, setup, pin=way != "unpinned"), check, note)
        try:
            try:
                used, rates = open_links(pool, way, transport == "distributed")
                used = way if pool.sites and way == "distributed" and routes.cross(pool) else used
                between = routes.measure(pool) if pool.sites else {}
            except WorkerMemoryError:
                raise  # the link is not to blame
            except (TimeoutError, WorkerError, BadLinkError) as error:
                pool.close()  # a stalled transfer cannot be taken back
                if pool.sites and way == "distributed":
                    remembered.keep(crossing_key(devices), time.time())
                elif isinstance(error, MachineLostError):
                    raise
                note(f"The {way} transport failed its test ({error}).")
                failure = WorkerLostError if isinstance(error, TimeoutError | WorkerLostError) else WorkerError
                continue
            speeds = Speeds(pool)
        except BaseException:
            pool.close()
            raise
        links = [
            {"link_bytes": rate, "copies_compete": device.index is None}
            for device, rate in zip(devices, rates, strict=True)
        ]
        return Started(pool=pool, transport=used, speeds=speeds, links=links, notes=notes, routes=between)
    raise failure(f"No link between the workers works. {' '.join(notes)} Try fewer devices.")
