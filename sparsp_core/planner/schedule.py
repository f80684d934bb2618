"""Which window goes to the pool next. The real queue and the simulator both run on this."""

from dataclasses import dataclass

from sparsp_core.planner.windows import Plan


def passes_in_flight(stages: int) -> int:
    """How many passes to keep launched: one for each stage, and spares that hide the host's turn and decoding."""
    return 2 if stages == 1 else stages + 3


@dataclass(frozen=True)
class Pass:
    """A window's k-th trip through the model. It `keeps` keys for the window before it or `uses` those of the next."""

    window: int
    call: int
    keeps: bool
    uses: bool


class Schedule:
    """Chooses the next pass to launch: that of the oldest window whose inputs exist.

    It does not know how often a sampler calls the model; it is told of each call.
    """

    def __init__(self, plan: Plan, stages: int) -> None:
        self.plan, self.depth = plan, passes_in_flight(stages)
        self.asked = [1] * len(plan.blocks)  # a sampler's first call waits for nothing
        self.finished = [block < plan.given for block in range(len(plan.blocks))]
        self.launched = [0] * len(plan.windows)
        self.switch: int | None = None  # the first call that goes to the second expert
        self.in_flight = 0
        self._stages, self._hurried_calls = stages, 0
        self._candidates = {0}
        self._begun = 0  # windows past this one are not looked at until it has begun

    def resume(self, launched: list[int]) -> None:
        self.launched = launched
        self._begun = max((window + 1 for window, calls in enumerate(launched) if calls), default=0)
        self._candidates = set(range(min(self._begun + 1, len(launched))))

    def hurry_first_block(self, calls: int) -> None:
        """Favours the first block, which takes this many calls: until then, other passes only fill idle stages."""
        self._hurried_calls = calls

    def ask(self, block: int, call: int, expert: int) -> None:
        self.asked[block] = call + 1
        if expert and self.switch is None:
            self.switch = call
        self._touch(block)

    def finish(self, block: int) -> None:
        self.finished[block] = True
        self._touch(block)

    def land(self) -> None:
        self.in_flight -= 1

    def expert(self, call: int) -> int:
        return int(self.switch is not None and call >= self.switch)

    def _touch(self, block: int) -> None:
        self._candidates.update(window for window, _ in self.plan.readers[block] if window <= self._begun)
        self._candidates.update(w + 1 for w in self.plan.feeders[block] if w < min(self._begun, len(self.launched) - 1))

    def _linked(self, window: int, call: int) -> bool:
        """Whether this pass reads the cache of the next window's previous pass."""
        return call > 0 and self.plan.lookahead(window) > 0 and self.expert(call) == self.expert(call - 1)

    def _ready(self, index: int) -> bool:
        window, call = self.plan.windows[index], self.launched[index]
        if all(self.finished[block] for block in window.feeds):
            return False
        for source in window.sources:
            if source.lead is None or self.finished[source.block]:
                if not self.finished[source.block]:
                    return False
            elif self.asked[source.block] <= call + source.lead:
                return False
        if self._linked(index, call) and self.launched[index + 1] < call:
            return False
        if index and self.plan.lookahead(index - 1):  # wait to learn whether the window before wants these keys
            before = window.feeds.start - 1
            return self.finished[before] or self.asked[before] > call + 1
        return True

    def _may_queue(self, window: int) -> bool:
        if self.in_flight < self._stages or not self._hurried_calls or self.finished[self.plan.given]:
            return True
        looks_ahead = self.plan.settings.context_mode == "blend" or self.plan.lookahead(0) > 0
        return window + self.launched[window] < self._hurried_calls if looks_ahead else window == 0

    def _priority(self, window: int) -> tuple[bool, int, int, int]:
        # A cache is large, so its reader goes first. The last windows advance together, or the final one would
        # be left to take its steps alone.
        call = self.launched[window]
        return not self._linked(window, call), min(window, len(self.launched) - self.depth), call, window

    def next(self) -> Pass | None:
        """Returns the pass to launch, if one is ready. Call `land` when that pass comes back."""
        if self.in_flight >= self.depth:
            return None
        self._candidates = set(filter(self._ready, self._candidates))
        ready = set(filter(self._may_queue, self._candidates))
        if not ready:
            return None
        window = min(ready, key=self._priority)
        call = self.launched[window]
        self.launched[window] += 1
        self.in_flight += 1
        self._begun = max(self._begun, window + 1)
        self._candidates.update(w for w in (window - 1, window + 1) if 0 <= w < len(self.launched))
        wanted = window > 0 and not self.finished[self.plan.windows[window].feeds.start - 1]
        return Pass(window, call, wanted and self._linked(window - 1, call + 1), self._linked(window, call))
