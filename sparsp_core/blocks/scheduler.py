"""Runs the block queues of a film's shots side by side, so that the workers are busy to the end."""

import contextlib
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from sparsp_core.blocks.queue import BlockQueue


@dataclass(frozen=True)
class Task:
    """A shot to sample. `start` gives its running queue, which makes so many `passes` of this `cost` each."""

    start: Callable[[], AbstractContextManager[BlockQueue]]
    passes: int = 1
    cost: float = 1


class _Chain:
    """Tasks that each need the one before."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks, self.stack = list(tasks), contextlib.ExitStack()
        self.queue: BlockQueue | None = None

    def current(self) -> BlockQueue | None:
        """Ends the queue if it is finished, and returns the first that is not."""
        while self.tasks:
            self.queue = self.queue or self.stack.enter_context(self.tasks[0].start())
            if self.queue.share_done < 1:
                break
            self.stack.close()
            self.queue, self.tasks = None, self.tasks[1:]
        return self.queue

    @property
    def work_left(self) -> float:
        assert self.queue
        task = self.tasks[0]
        done = min(task.passes, max(self.queue.passes, self.queue.share_done * task.passes))
        return sum(each.passes * each.cost for each in self.tasks) - done * task.cost


def run(
    chains: Sequence[Sequence[Task]],
    wait: Callable[[], None],
    stopping: Callable[[], bool] = lambda: False,
    most_passes: float = math.inf,
    on_width: Callable[[int], None] = lambda _: None,
) -> None:
    """Samples until all is finished or `stopping` is true. `wait` blocks until a pass may have returned.

    At most `most_passes` are in flight. Earlier chains go first, so that the film can be watched, unless a later one
    would be left to run alone at the end. `on_width` is told how many chains are left.
    """
    left = [_Chain(tasks) for tasks in chains]
    with contextlib.ExitStack() as stack:
        for chain in left:
            stack.enter_context(chain.stack)
        while (queues := {chain: queue for chain in left if (queue := chain.current())}) and not stopping():
            on_width(len(left := list(queues)))
            work = {chain: chain.work_left for chain in left}
            least = sum(work.values()) / most_passes
            for chain in sorted(left, key=lambda each: -work[each] if work[each] >= least else 0):
                while sum(queue.in_flight for queue in queues.values()) < most_passes and queues[chain].launch():
                    pass
            assert any(queue.in_flight for queue in queues.values()), "the schedule deadlocked"
            if not any(queue.land() for queue in queues.values()):
                wait()
