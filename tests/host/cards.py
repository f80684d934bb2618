"""What the tests on simulated cards ask about the workers."""

from sparsp_core import remembered
from tests.simulated_card import machine


def usage(counter):
    """Its value for each worker of the warm pool."""
    from sparsp_core.host.engine import pools

    (warm,) = pools.warm_pools()
    return [getattr(machine.current().usage(process.pid), counter) for process in warm.pool.processes]


def held_when_vacated():
    from sparsp_core.host.engine import pools
    from sparsp_core.host.runner.requests import Vacate

    (warm,) = pools.warm_pools()
    warm.pool.call(warm.pool.everyone, Vacate())
    return usage("held_bytes")


def forget_margins():
    for path in remembered.folder().glob("*.json") if remembered.folder() else ():
        if '"margin' in path.read_text():
            path.unlink()
