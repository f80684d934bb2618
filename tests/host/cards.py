"""What the tests on simulated cards ask about the workers."""

from sparsp_core import disk_cache
from tests.simulated_card import machine


def usage(counter):
    """Its value for each worker of the warm pool."""
    from sparsp_core.engine import pools

    (handle,) = pools.warm_pools()
    return [getattr(machine.current().usage(process.pid), counter) for process in handle.pool.processes]


def held_when_vacated():
    from sparsp_core.engine import pools
    from sparsp_core.weights.requests import Offload

    (handle,) = pools.warm_pools()
    handle.pool.call(handle.pool.everyone, Offload())
    return usage("held_bytes")


def forget_margins():
    for path in disk_cache.folder().glob("*.json") if disk_cache.folder() else ():
        if '"margin' in path.read_text():
            path.unlink()
