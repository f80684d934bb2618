"""Tests change the number of workers far more often than users do, and each worker takes seconds to start."""

import pytest

_MOST_WORKERS = 4


@pytest.fixture(scope="session")
def spares(comfy_base):
    yield (kept := {})
    for warm in kept.values():
        warm.close()


@pytest.fixture(scope="module", autouse=True)
def spare_pools(spares):
    """A small pool that another size would end is set aside instead, until its own size is asked for again."""
    from sparsp_core.host.engine import pools

    make_way, close_idle = pools._make_way, pools.close_idle

    def swap(chosen):
        make_way(chosen)
        with pools._lock:
            for key, warm in list(pools._pools.items()):
                if key[0] != chosen and len(key[0]) <= _MOST_WORKERS and not warm.busy and key not in spares:
                    spares[key] = pools._pools.pop(key)
            for key in [key for key in spares if key[0] == chosen and key not in pools._pools]:
                pools._pools[key] = spares.pop(key)

    def close_spares_too(*chosen):
        while spares and not chosen:
            spares.popitem()[1].close()
        return close_idle(*chosen)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pools, "_make_way", swap)
        patch.setattr(pools, "close_idle", close_spares_too)
        yield
