"""The block queue's checkpoints, which keep the journal's size in step with the video's, and where a run resumes."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from sparsp_core.blocks.sampler import Sampler
from sparsp_core.blocks.state import BlockState
from sparsp_core.blocks.tracker import Snapshot
from sparsp_core.planner.windows import Plan
from sparsp_core.storage.journal import Journal
from sparsp_core.storage.journal_files import Entry


@dataclass(frozen=True)
class Checkpoint:
    """The block queue's state, as it is saved in the journal."""

    calls: list[int]  # for each window, the call that it goes on from
    finished: list[bool]
    switch: int | None  # the second expert's first call, if that is known
    states: dict[int, BlockState]


def _entry(plan: Plan, block: BlockState, calls: Sequence[int]) -> Entry:
    tensors = {f"part {call} {window}": part for (call, window), part in block.parts.items()}
    for window, source in plan.readers[block.block]:
        for call in block.states:
            own = block.sampler and call == block.call  # that x is in the sampler's memory
            if source.lead is not None and call >= calls[window] + source.lead and not own:
                tensors[f"x {call} {source.latents.start} {source.latents.stop}"] = block.x(call, source.latents)
    if not block.sampler:
        return Entry(tensors, {})
    snapshot = block.sampler.tracker.snapshot()
    tensors |= {f"memory {serial}": data for serial, data in snapshot.memory.items()}
    return Entry(tensors, {"call": block.call, "numbers": snapshot.numbers, "trace": snapshot.trace})


def save(journal: Journal, plan: Plan, checkpoint: Checkpoint) -> int:
    """Writes a checkpoint and returns its size in bytes, whether or not the disk took it."""
    entries = {index: _entry(plan, block, checkpoint.calls) for index, block in checkpoint.states.items()}
    facts = {"calls": checkpoint.calls, "finished": checkpoint.finished, "switch": checkpoint.switch}
    journal.save_checkpoint(entries, facts)
    return sum(entry.nbytes for entry in entries.values())


def _named(entry: Entry, kind: str) -> Iterable[tuple[list[int], Tensor]]:
    for name, tensor in entry.tensors.items():
        if name.startswith(f"{kind} "):
            yield [int(number) for number in name.split()[1:]], tensor


def _fill(block: BlockState, entry: Entry) -> None:
    block.parts = {(call, window): part for (call, window), part in _named(entry, "part")}
    for (call, start, stop), x in _named(entry, "x"):
        if call not in block.states:
            block.states[call] = x.new_zeros((*x.shape[:2], len(block.span), *x.shape[3:]))
        block.x(call, range(start, stop)).copy_(x)
    if block.sampler:
        facts = entry.facts
        snapshot = Snapshot({key: data for (key,), data in _named(entry, "memory")}, facts["numbers"], facts["trace"])
        for call, query in enumerate(block.sampler.catch_up(facts["call"], snapshot)):
            if call == facts["call"]:
                block.asked(call, query, query.x.to("cpu", copy=True))
            elif call in block.states:
                block.asked(call, query, block.states[call])


def load(
    journal: Journal, plan: Plan, latents: Tensor, sampler: Callable[[int], Sampler], done: int
) -> Checkpoint | None:
    """Returns the journal's checkpoint if it is whole and has the first `done` blocks, which go into `latents`."""
    facts = journal.checkpoint()
    if facts is None or not all(facts["finished"][:done]):
        return None
    for index, span in enumerate(plan.blocks):
        if facts["finished"][index] and index >= plan.given:
            if not (found := journal.block(index)):
                return None
            latents[:, :, span.start : span.stop] = found[0]
    states: dict[int, BlockState] = {}
    with contextlib.ExitStack() as unless_whole:
        for index in facts["blocks"]:
            if not (entry := journal.checkpoint_block(index)):
                return None
            states[index] = BlockState(plan, index, None if facts["finished"][index] else sampler(index))
            unless_whole.callback(states[index].close)
            _fill(states[index], entry)
        unless_whole.pop_all()
    return Checkpoint(facts["calls"], facts["finished"], facts["switch"], states)


LOG_LIMIT = 8  # times the size of the video's latents


class CheckpointPolicy:
    """Decides what the journal saves: a log of passes until that is at its limit, and checkpoints from then on.

    A checkpoint is due when the passes since the last would have taken as many bytes as it did, so checkpoints write no
    more than the log would.
    """

    def __init__(
        self, journal: Journal, plan: Plan, latents: Tensor, states: Mapping[int, BlockState], checkpoints: bool
    ) -> None:
        self._journal, self._plan, self._states = journal, plan, states
        self._limit = LOG_LIMIT * latents.nbytes
        self.logging, self.checkpoints = True, checkpoints
        self._unlogged: tuple[int, int, Tensor] | None = None
        self._behind = self._checkpoint_bytes = 0

    def _can_checkpoint(self) -> bool:
        if not self.checkpoints:
            return False
        if any(block.sampler and block.sampler.tracker.blind for block in self._states.values()):
            self._journal.note(
                "The sampler or a guidance patch computes outside PyTorch, so its state cannot be saved. "
                "The journal logs its steps instead, and may grow large."
            )
            return False
        return True

    def landed(self, window: int, call: int, prediction: Tensor) -> None:
        """Holds a pass's prediction to be logged later, so that the workers do not wait for the disk."""
        self._unlogged = (window, call, prediction)

    def _log(self) -> None:
        if self._unlogged:
            size = self._unlogged[2].nbytes
            room = self.logging and (self._journal.pass_bytes + size <= self._limit or not self._can_checkpoint())
            self.logging = room and self._journal.save_pass(*self._unlogged)
            self._behind += 0 if self.logging else size
            self._unlogged = None

    def finished(self, block: int, latents: Tensor, calls: int) -> None:
        self._log()
        self._journal.save_block(block, latents, calls)

    def moved_on(self, done: int) -> None:
        if self.logging and done < len(self._plan.blocks):
            forget_old_passes(self._journal, self._plan, done)

    def write(self, now: Callable[[], Checkpoint], leaving: bool = False) -> None:
        self._log()
        if self._behind and (leaving or self._behind >= self._checkpoint_bytes) and self._can_checkpoint():
            self._behind, self._checkpoint_bytes = 0, save(self._journal, self._plan, now())


_MARGIN = 2  # finished blocks that can be done again if the newest files are torn


@dataclass(frozen=True)
class Restart:
    """Where a run resumes from the log of passes."""

    done: int  # the blocks before this one are finished
    replayed: set[int]  # finished blocks that run again
    calls: list[int]  # how many each window has made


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
    """Finds where to resume from the log of passes, and puts the finished blocks into `latents`.

    A window with fewer than `least_calls` counts as not begun.
    """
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
