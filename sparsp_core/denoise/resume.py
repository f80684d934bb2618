"""Where a journal's log of passes lets a run start again.

The blocks that were underway are replayed: fresh samplers are fed the logged predictions.
So are the few finished blocks whose earlier states the remaining windows read.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from sparsp_core.denoise.journal import Journal
from sparsp_core.plan.windows import Plan

_MARGIN = 2  # finished blocks that can be done again if the newest files are torn


@dataclass(frozen=True)
class Restart:
    """Blocks before `done` are finished, and the `replayed` ones among them run again. Windows have made `calls`."""

    done: int
    replayed: set[int]
    calls: list[int]


def _read_by_the_rest(plan: Plan, done: int) -> set[int]:
    """Finished blocks whose states along the way are read by windows that feed the blocks from `done` on."""
    windows = {window for feeders in plan.feeders[done : done + 3] for window in feeders}
    sources = (source for window in windows for source in plan.windows[window].sources)
    return {source.block for source in sources if source.lead is not None and source.block < done}


def forget_old_passes(journal: Journal, plan: Plan, done: int) -> None:
    first = max(plan.given, done - _MARGIN)
    needed = {window for block in _read_by_the_rest(plan, first) for window in plan.feeders[block]}
    journal.forget_passes(lambda window: window < plan.feeders[first][0] and window not in needed)


def restart_call(plan: Plan, landed: Sequence[int], finished: Sequence[bool], window: int) -> int:
    """The call that a window would go on from. The feature cache is lost, so the passes that filled it run again."""
    call, earlier = landed[window], window - 1
    while call and earlier >= 0 and plan.lookahead(earlier) and not finished[plan.windows[earlier].feeds.start]:
        call = min(call, max(0, landed[earlier] - (window - earlier)))
        earlier -= 1
    return call


def restart(journal: Journal, plan: Plan, latents: Tensor, least_calls: int) -> Restart:
    """Also put the finished blocks into `latents`. A window with fewer than `least_calls` counts as not begun."""
    done, total = plan.given, 0
    while done < len(plan.blocks) and (found := journal.block(done)):
        span = plan.blocks[done]
        latents[:, :, span.start : span.stop], total = found
        done += 1
    calls = [0] * len(plan.windows)
    for index in range(len(calls)):
        while journal.prediction(index, calls[index]) is not None:
            calls[index] += 1
    calls = [made if made >= least_calls else 0 for made in calls]

    def broken() -> list[int]:
        return [b for b in _read_by_the_rest(plan, done) if any(calls[w] < total for w in plan.feeders[b])]

    while broken():
        done = min(broken())
    landed = [total if window.feeds.stop <= done else made for window, made in zip(plan.windows, calls, strict=True)]
    finished = [block < done for block in range(len(plan.blocks))]
    calls = [restart_call(plan, landed, finished, window) for window in range(len(landed))]
    return Restart(done, _read_by_the_rest(plan, done), calls)
