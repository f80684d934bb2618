"""The blocks that are underway, saved as they stand. It takes the place of a log of passes that has grown too long."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from sparsp_core.denoise.journal import Journal
from sparsp_core.denoise.journal_files import Entry
from sparsp_core.denoise.sampler import Sampler
from sparsp_core.denoise.tracker import Snapshot
from sparsp_core.denoise.underway import Underway
from sparsp_core.plan.windows import Plan


@dataclass(frozen=True)
class Checkpoint:
    """Each window goes on from its entry in `calls`. `switch` is the second expert's first call, if that is known."""

    calls: list[int]
    finished: list[bool]
    switch: int | None
    underway: dict[int, Underway]


def _entry(plan: Plan, block: Underway, calls: Sequence[int]) -> Entry:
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
    """It gives the checkpoint's size in bytes, whether or not the disk took it."""
    entries = {index: _entry(plan, block, checkpoint.calls) for index, block in checkpoint.underway.items()}
    facts = {"calls": checkpoint.calls, "finished": checkpoint.finished, "switch": checkpoint.switch}
    journal.save_checkpoint(entries, facts)
    return sum(entry.nbytes for entry in entries.values())


def _named(entry: Entry, kind: str) -> Iterable[tuple[list[int], Tensor]]:
    for name, tensor in entry.tensors.items():
        if name.startswith(f"{kind} "):
            yield [int(number) for number in name.split()[1:]], tensor


def _fill(block: Underway, entry: Entry) -> None:
    block.parts = {(call, window): part for (call, window), part in _named(entry, "part")}
    for (call, start, stop), x in _named(entry, "x"):
        if call not in block.states:
            block.states[call] = x.new_zeros((*x.shape[:2], len(block.span), *x.shape[3:]))
        block.x(call, range(start, stop)).copy_(x)
    if block.sampler:
        facts = entry.facts
        snapshot = Snapshot({key: data for (key,), data in _named(entry, "memory")}, facts["numbers"], facts["trace"])
        for call, question in enumerate(block.sampler.catch_up(facts["call"], snapshot)):
            if call == facts["call"]:
                block.asked(call, question, question.x.to("cpu", copy=True))
            elif call in block.states:
                block.asked(call, question, block.states[call])


def load(
    journal: Journal, plan: Plan, latents: Tensor, sampler: Callable[[int], Sampler], done: int
) -> Checkpoint | None:
    """The journal's checkpoint, if it is whole and has at least the first `done` blocks, which go into `latents`."""
    facts = journal.checkpoint()
    if facts is None or not all(facts["finished"][:done]):
        return None
    for index, span in enumerate(plan.blocks):
        if facts["finished"][index] and index >= plan.given:
            if not (found := journal.block(index)):
                return None
            latents[:, :, span.start : span.stop] = found[0]
    underway: dict[int, Underway] = {}
    with contextlib.ExitStack() as unless_whole:
        for index in facts["blocks"]:
            if not (entry := journal.checkpoint_block(index)):
                return None
            underway[index] = Underway(plan, index, None if facts["finished"][index] else sampler(index))
            unless_whole.callback(underway[index].close)
            _fill(underway[index], entry)
        unless_whole.pop_all()
    return Checkpoint(facts["calls"], facts["finished"], facts["switch"], underway)
