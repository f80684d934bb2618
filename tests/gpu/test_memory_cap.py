"""A worker's memory cap, on a simulated card whose driver spills to RAM instead of failing, as Windows' does."""

import contextlib
import os

import pytest

from sparsp_core.errors import WorkerMemoryError
from sparsp_core.pool import devices, startup
from tests.gpu.link_service import SERVICE, Take

pytestmark = [pytest.mark.simulated, pytest.mark.usefixtures("without_comfyui")]
MB, KEPT_FREE = 1 << 20, 256


@contextlib.contextmanager
def spilling(machine, workers):
    """Workers on one card, of which they may have 100 MB together."""
    started = startup.start(devices.resolve([1] * workers, None), "shared", SERVICE, {}, lambda: None)
    with contextlib.closing(started.pool):
        started.cards()  # the probes need more than that
        card = machine.cards[1]
        card.total_bytes += (100 + KEPT_FREE) * MB - card.free_bytes()
        card.unseen_bytes = -1 << 40
        yield started, card


def fits(started, worker, megabytes):
    with contextlib.suppress(WorkerMemoryError):
        return started.pool.call([worker], Take(megabytes)) == [None]
    started.pool.abort()
    return False


def test_the_cap_follows_what_others_take_and_free_and_hides_no_memory_from_the_planner(machine_with):
    with spilling(machine_with("4090", "4090"), 1) as (started, card):
        (before,) = started.cards()
        assert [fits(started, 0, megabytes) for megabytes in (110, 90, 95)] == [False, True, True]
        assert started.cards()[0].memory == before.memory
        other = card.processes[-1]
        other.pid, other.held_bytes = os.getppid(), 50 * MB
        try:
            assert [fits(started, 0, megabytes) for megabytes in (0, 90, 40)] == [True, False, True]
        finally:
            other.pid = other.held_bytes = 0
        assert fits(started, 0, 90)


def test_workers_on_one_card_keep_to_their_shares_which_follow_the_card(machine_with):
    with spilling(machine_with("4090", "4090"), 2) as (started, card):
        card.total_bytes += 300 * MB  # 656 MB are free, and a worker alone could have 400
        started.cards()
        assert [fits(started, 0, megabytes) for megabytes in (340, 320)] == [False, True]
        card.total_bytes += 100 * MB
        started.cards()
        assert fits(started, 0, 340)
