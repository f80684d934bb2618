"""The life cycle of everything that uses a pool: borrow it, run, start again after a fault, and give it back."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import TypeVar

from sparsp_core.engine import pools
from sparsp_core.engine.handle import PoolHandle
from sparsp_core.errors import CrossingLostError, MachineError, MachineLostError, WorkerLostError, WorkerMemoryError
from sparsp_core.pool import devices
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.remote.machines import discovery
from sparsp_core.ui.progress import Progress

Result = TypeVar("Result")
Self = TypeVar("Self", bound="Engine")

_RESTARTS = 1


class ReplanError(Exception):
    """Raised by an action that has learnt something which calls for another plan. The engine runs it again."""


class Engine:
    """Runs actions on a pool, and recovers from its faults. The pool is given back when the `with` block ends.

    A `local` engine uses only this machine's workers. `notes` has a line for each fault that it recovered from.
    """

    def __init__(self, settings: PoolSettings, progress: Progress, *, local: bool = False) -> None:
        self._settings, self._progress, self._local = settings, progress, local
        self._borrowed = contextlib.ExitStack()
        self._handle: PoolHandle | None = None
        self._restarts, self._crossing_failed = _RESTARTS, False
        self._lost: tuple[str, ...] = ()  # machines
        self._begun = local  # from then on, a run can do without a machine that the workflow named
        self.notes: list[str] = []

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.give_back()

    def give_back(self) -> None:
        """Withdraw all open requests and return the pool. The next `run` borrows one again."""
        self._handle = None
        self._borrowed.close()

    def _remaining(self) -> PoolSettings:
        """Returns the settings without the machines and the transport that have failed."""
        settings = self._settings
        if self._lost:  # a forced number of stages was meant for more devices
            settings = dataclasses.replace(settings, without=self._lost, stages=0)
        return dataclasses.replace(settings, transport="shared") if self._crossing_failed else settings

    def _shrink(self, worker: int) -> str:
        """Make the next attempt need less of a worker's memory. Returns how, or "" if it cannot."""
        return ""

    def _goes_on_without(self, machine: str, cause: str) -> bool:
        """Drop a machine. False if the workflow named it and the work has not begun, or named no other."""
        wanted, self._lost = devices.parse(self._settings.devices), (*self._lost, machine)
        discovery.exclude(machine, cause)
        left = [
            entry for entry in wanted if not isinstance(entry, devices.RemoteEntry) or entry.machine not in self._lost
        ]
        return not wanted or bool(left and self._begun)

    def run(self, action: Callable[[PoolHandle], Result], needed: Callable[[], bool] = lambda: True) -> Result | None:
        """Call `action` on a pool, and again after a fault that can be mended, if it is still `needed` then."""
        while True:
            try:
                if not self._handle:
                    say, check = self._progress.say, self._progress.check
                    borrowing = pools.borrow(self._remaining(), say, check, near=self._local)
                    self._handle = self._borrowed.enter_context(borrowing)
                return action(self._handle)
            except ReplanError:
                self.give_back()
                continue
            except WorkerMemoryError as error:
                if not self._handle or not (remedy := self._shrink(error.worker)):
                    raise
                cause = str(error)
                text = note = f"{self._handle.pool.devices[error.worker].name} ran out of memory, and {remedy}"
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
            self.notes.append(note)
            self.give_back()
            if not needed():
                return None
            self._progress.update(phase="starting", text=text)
