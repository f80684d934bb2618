import pytest

from sparsp_core.pool import startup
from sparsp_core.pool.devices import Device
from testkit.attention_service import SERVICE


@pytest.fixture(scope="module", params=["shared", "distributed"])
def workers(request):
    """Five processes that need only torch."""
    started = startup.start([Device()] * 5, request.param, SERVICE, {}, lambda: None)
    assert started.transport == request.param
    yield started.pool
    started.pool.close()
