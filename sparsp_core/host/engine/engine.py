"""The one life cycle of every node that uses a pool: borrow, plan, load, run, start again after a fault, report."""

import contextlib
import dataclasses
import enum
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from sparsp_core.errors import CrossingLostError, MachineError, MachineLostError, WorkerLostError, WorkerMemoryError
from sparsp_core.host.engine import pools
from sparsp_core.host.engine.courier import ReplanError
from sparsp_core.host.engine.order import Order
from sparsp_core.host.engine.session import Session
from sparsp_core.host.ui.live import Live
from sparsp_core.network.machines import survey
from sparsp_core.parallel.job import PatchError
from sparsp_core.pool import devices
from sparsp_core.pool.margins import Margins

Result = TypeVar("Result")

_RESTARTS = 1


class State(enum.Enum):
    WITHOUT_POOL = enum.auto()  # at first, and after a fault
    UNPLANNED = enum.auto()  # it has a pool, but no session for its order
    READY = enum.auto()


class Engine:
    """Make one with `engine()`. A user's Stop raises nothing: it is `live.stopping`, which stays set."""

    def __init__(self, order: Order, live: Live, borrowed: contextlib.ExitStack) -> None:
        self._order, self._live, self._borrowed = order, live, borrowed
        self._state = State.WITHOUT_POOL
        self._warm: pools.Warm | None = None
        self._session: Session | None = None  # the latest, which can still report after its pool has gone
        self._margins, self._restarts = Margins(), _RESTARTS
        self._notes: list[str] = []
        self._stored_bytes = 0
        self._lost: tuple[str, ...] = ()  # machines
        self._crossing_failed = False

    def change(self, order: Order) -> None:
        """The next `run` plans anew, on the same pool."""
        self._order = order
        if self._state is State.READY:
            self._state = State.UNPLANNED

    def give_back(self) -> None:
        """Open jobs are withdrawn, and the next `run` borrows a pool and plans anew."""
        self._borrowed.close()
        self._state = State.WITHOUT_POOL

    def _ready(self) -> Session:
        if self._lost:  # a forced number of stages was meant for more devices
            settings = dataclasses.replace(self._order.settings, without=self._lost, stages=0)
            self._order = dataclasses.replace(self._order, settings=settings)
        if self._crossing_failed:
            settings = dataclasses.replace(self._order.settings, transport="shared")
            self._order = dataclasses.replace(self._order, settings=settings)
        if self._state is State.WITHOUT_POOL:
            borrowing = pools.borrow(self._order.settings, self._live.say, self._live.check)
            self._warm, self._state = self._borrowed.enter_context(borrowing), State.UNPLANNED
        if self._state is State.UNPLANNED:
            assert self._warm
            self._session, self._state = Session(self._warm, self._order, self._margins, self._live), State.READY
            self._stored_bytes += self._session.stored_bytes
        assert self._session
        return self._session

    def _goes_on_without(self, machine: str, cause: str) -> bool:
        """Not if the workflow named a machine that failed before the work began, or named no other."""
        wanted, self._lost = devices.parse(self._order.settings.devices), (*self._lost, machine)
        survey.shun(machine, cause)
        left = [entry for entry in wanted if not isinstance(entry, devices.Far) or entry.machine not in self._lost]
        return not wanted or bool(left and self._session)

    def run(self, action: Callable[[Session], Result], needed: Callable[[], bool] = lambda: True) -> Result | None:
        """Call `action` on a ready pool, and again after a fault that can be mended, if it is still `needed` then."""
        while True:
            try:
                return action(self._ready())
            except (PatchError, ReplanError) as error:
                assert self._session
                self.give_back()
                if isinstance(error, PatchError):
                    self._session.courier.learn(error.edition, error.problem)
                continue
            except WorkerMemoryError as error:
                if not self._margins.widen(error.worker):
                    raise
                name = self._warm.pool.devices[error.worker].name if self._warm else ""
                note = f"{name} ran out of memory, and now keeps fewer weights on the card. Later runs will too."
                cause, text = str(error), note
            except (MachineError, MachineLostError) as error:
                if not self._goes_on_without(error.machine, str(error).splitlines()[0]) and needed():
                    raise
                cause = str(error)
                text = note = f"{cause.splitlines()[0]} The run went on without that machine."
            except CrossingLostError as error:
                self._crossing_failed, cause = True, str(error)
                text = note = f"{cause} The run went on through the machines' TLS channel."
            except WorkerLostError as error:
                if not self._restarts and needed():
                    raise
                self._restarts = max(0, self._restarts - 1)
                cause, text = str(error), "A worker was lost. Starting the workers again."
                what = "The workers were started again." if needed() else "A worker was lost after the work was done."
                note = f"{what} {cause.splitlines()[0]}"
            logging.warning("SparSP: %s\n%s", cause, note)
            self._notes.append(note)
            self.give_back()
            if not needed():
                return None
            self._live.update(phase="starting", text=text)

    def report(self, as_planned: bool) -> dict[str, Any]:
        """Its `settings` are those that the engine chose."""
        assert self._session
        dtype = str(self._order.models[0].dtype).removeprefix("torch.")
        report = self._session.report(as_planned)
        report["settings"] = {"attention": self._session.attention.to_json(), "dtype": dtype}
        report["traffic"]["weight_bytes"] = self._stored_bytes
        return report | {"notes": list(dict.fromkeys(report["notes"] + self._notes))}


@contextlib.contextmanager
def engine(order: Order, live: Live) -> Iterator[Engine]:
    """Its pool is given back however the block ends."""
    with contextlib.ExitStack() as borrowed:
        yield Engine(order, live, borrowed)
