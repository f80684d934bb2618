"""Replays the real schedule against the cost model."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sparsp_core.planner.schedule import Pass, Schedule
from sparsp_core.planner.work import Work


@dataclass(frozen=True)
class Span:
    """A stage's time on one model call of a pass, or on decoding if there is no pass."""

    stage: int
    start: float
    stop: float
    of: Pass | None


@dataclass
class Timeline:
    """A simulated run: its length, when its first block is shown, and what each stage did."""

    seconds: float = 0.0
    first_block: float = 0.0
    spans: list[Span] = field(default_factory=list)

    def draw(self, columns: int = 100) -> str:
        """Draws a row for each stage: the last digit of the window in work, d for decoding and a dot for idling."""
        rows = [["."] * columns for _ in range(1 + max(span.stage for span in self.spans))]
        for span in self.spans:
            for column in range(*(round(columns * t / self.seconds) for t in (span.start, span.stop))):
                rows[span.stage][column] = "d" if span.of is None else str(span.of.window % 10)
        return "\n".join(f"stage {stage} {''.join(row)}" for stage, row in enumerate(rows))


@dataclass(frozen=True, kw_only=True)
class SimulatedPool:
    """A pool as timings. `model_call(pass)` gives each stage's seconds for one model call and for the hop after it."""

    stages: int
    model_call: Callable[[Pass], Sequence[tuple[float, float]]]
    decode_stages: tuple[int, ...] = (0,)
    decode_seconds: float = 0.0  # for one latent


def simulate(work: Work, machine: SimulatedPool) -> Timeline:
    plan, timeline = work.plan, Timeline()
    schedule = Schedule(plan, machine.stages)
    schedule.switch = work.switch
    if work.decoding:
        schedule.hurry_first_block(len(work.model_calls))
    free = [0.0] * machine.stages  # workers take their commands in order
    free_link = [0.0] * machine.stages  # a hop may take longer than the stage before it
    landing: list[tuple[float, int, int]] = []
    arrived: Counter[tuple[int, int]] = Counter()
    now = 0.0

    def occupy(stage: int, ready: float, seconds: float, of: Pass | None) -> float:
        start = max(free[stage], ready)
        free[stage] = start + seconds
        timeline.spans.append(Span(stage, start, free[stage], of))
        return free[stage]

    while True:
        while (launched := schedule.next()) is not None:
            for _ in range(work.model_calls[launched.call]):
                ready = now
                for stage, (seconds, hop) in enumerate(machine.model_call(launched)):
                    ready = free_link[stage] = max(occupy(stage, ready, seconds, launched), free_link[stage]) + hop
            heapq.heappush(landing, (ready, launched.window, launched.call))
        if not landing:
            break
        now, window, call = heapq.heappop(landing)
        schedule.land()
        for block in plan.windows[window].feeds:
            arrived[block, call] += 1
            if arrived[block, call] < len(plan.feeders[block]):
                continue
            if call + 1 < len(work.model_calls):
                schedule.ask(block, call + 1, schedule.expert(call + 1))
                continue
            schedule.finish(block)
            decoding = machine.decode_seconds * len(plan.blocks[block])
            shown = max(occupy(stage, now, decoding, None) for stage in machine.decode_stages) if decoding else now
            timeline.first_block = timeline.first_block or shown
    assert all(schedule.finished), "the schedule deadlocked"
    timeline.seconds = max(now, *free)
    return timeline
