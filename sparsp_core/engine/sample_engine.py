"""The engine of the samplers and of SparSP Model. On each pool that it borrows, it measures, plans and then loads."""

import dataclasses
from collections.abc import Callable
from typing import Any

from sparsp_core.engine import measure
from sparsp_core.engine.decoding.streaming import StreamingVae
from sparsp_core.engine.engine import Engine, ReplanError, Result
from sparsp_core.engine.handle import PoolHandle
from sparsp_core.engine.planning import ExecutionPlan, PoolFacts, plan
from sparsp_core.engine.request import SampleRequest, Workload
from sparsp_core.engine.session import Session
from sparsp_core.planner.margins import Margins, WeightBudgets
from sparsp_core.planner.memory import NoRoomError
from sparsp_core.pool.model_requests import PatchError
from sparsp_core.ui.progress import Progress


class SampleEngine(Engine):
    """Gives each action a `Session` for the request.

    `began_with` gives "dense" or "sparse" once a job is bound to one. Without it, the first plan's choice stays.
    """

    def __init__(
        self,
        request: SampleRequest,
        workload: Workload,
        progress: Progress,
        began_with: Callable[[], str | None] | None = None,
    ) -> None:
        super().__init__(request.pool, progress)
        self._request, self._workload, self._began_with = request, workload, began_with or self._earlier_choice
        self._session: Session | None = None  # the latest, which can still report after its pool has gone
        self._stale = True
        self._margins = Margins()
        self._rooms: WeightBudgets | None = None
        self._stored_bytes = 0

    def change(self, request: SampleRequest, workload: Workload) -> None:
        """Have the next `sample` plan anew, on the same pool."""
        self._request, self._workload, self._settings, self._stale = request, workload, request.pool, True

    def give_back(self) -> None:
        self._stale = True
        super().give_back()

    def sample(self, action: Callable[[Session], Result], needed: Callable[[], bool] = lambda: True) -> Result | None:
        """Call `action` with a session on a planned and loaded pool, and recover from faults as `run` does."""

        def in_session(handle: PoolHandle) -> Result:
            if self._stale or not self._session:
                self._session, self._stale, self._begun = self._start(handle), False, True
            try:
                return action(self._session)
            except PatchError as error:
                self.give_back()
                self._session.patch_sync.learn(error.version, error.problem)
                raise ReplanError from None

        return self.run(in_session, needed)

    def _earlier_choice(self) -> str | None:
        return self._session.plan.timed_choice if self._session else None

    def _shrink(self, worker: int) -> str:
        widened = self._rooms is not None and self._rooms.widen(worker)
        return "now keeps fewer weights on the card. Later runs will too." if widened else ""

    def _start(self, handle: PoolHandle) -> Session:
        """Measures, plans and loads. What is timed depends on the layout, so each timing follows a provisional plan."""
        request, workload = dataclasses.replace(self._request, pool=self._remaining()), self._workload
        sent = handle.store.sent_bytes()
        facts = dataclasses.replace(measure.pool_facts(handle, request, workload.grid), began_with=self._began_with())
        if workload.vae:
            facts, chosen = self._with_vae(handle, request, facts, workload.vae)
        else:
            chosen = plan(request, workload.work, facts)
        while untimed := chosen.untimed_workers:
            self._progress.say("Choosing each worker's sparse attention kernel")
            facts = measure.with_attention(facts, handle, request, workload.grid, untimed)
            chosen = plan(request, workload.work, facts)
        session = Session(handle, request, chosen, self._budgets_for(handle, chosen), self._progress, sent)
        self._stored_bytes += session.stored_bytes
        return session

    def _with_vae(
        self, handle: PoolHandle, request: SampleRequest, facts: PoolFacts, vae: StreamingVae
    ) -> tuple[PoolFacts, ExecutionPlan]:
        work, needs = self._workload.work, vae.needs(handle)
        try:
            chosen = plan(request, work, facts := dataclasses.replace(facts, decodings=(needs,)))
            if needs.on_host is not None:
                return facts, chosen
            handle.arrange([], self._budgets_for(handle, chosen).by_worker)
            decodings = vae.load_and_time(handle, facts.cards, chosen.layout)
            return (facts := dataclasses.replace(facts, decodings=decodings)), plan(request, work, facts)
        except NoRoomError:
            if not (on_host := vae.tiled_on_host(handle)):
                raise
        return (facts := dataclasses.replace(facts, decodings=(on_host,))), plan(request, work, facts)

    def _budgets_for(self, handle: PoolHandle, chosen: ExecutionPlan) -> WeightBudgets:
        network, layout, weights, devices = chosen.work.network, chosen.layout, {}, handle.pool.devices
        for worker in layout.members:
            own = layout.layers(layout.stage_of(worker))
            size = chosen.work.experts * (network.other_bytes + sum(network.layer_bytes[own.start : own.stop]))
            weights[worker] = size if handle.started.speeds.by_worker[worker]["upload_bytes"] else 0
        names = [f"{each.place}{each.uuid or 'cpu'} {devices[:n].count(each)}" for n, each in enumerate(devices)]
        self._rooms = self._margins.rooms(chosen.work, names, chosen.estimate.room, weights)
        return self._rooms

    def report(self, as_planned: bool) -> dict[str, Any]:
        """The pool's part of the run's report. Its `settings` are those that the plan chose."""
        assert self._session
        dtype = str(self._request.models[0].dtype).removeprefix("torch.")
        report = self._session.report(as_planned)
        report["settings"] = {"attention": self._session.plan.attention.to_json(), "dtype": dtype}
        report["traffic"]["weight_bytes"] = self._stored_bytes
        return report | {"notes": list(dict.fromkeys(report["notes"] + self.notes))}
