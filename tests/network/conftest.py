import contextlib

import pytest

from sparsp_core.remote import machines
from testkit.machines import Served, listing
from tests.host.conftest import _in_comfy, small, vae  # noqa: F401
from tests.host.faults import journals  # noqa: F401
from tests.network.cable import Cable


@pytest.fixture(scope="package")
def attic(host, tmp_path_factory):
    with contextlib.closing(Served(tmp_path_factory.mktemp("attic"), "--devices", "cpu,cpu")) as served:
        yield served


@pytest.fixture(scope="package")
def listed(attic, tmp_path_factory):
    """One list for many tests, which so share a warm pool."""
    from sparsp_core.engine import pools

    with listing(tmp_path_factory.mktemp("list") / "machines.json", {"Attic": attic.entry}):
        yield
    pools.release()


@pytest.fixture
def relist(listed, tmp_path, monkeypatch):
    """Lists other machines for one test."""
    import json

    def write(**entries):
        (path := tmp_path / "machines.json").write_text(json.dumps(entries))
        monkeypatch.setenv(machines.VARIABLE, str(path))

    monkeypatch.setattr(machines.discovery, "_excluded", {})
    return write


@pytest.fixture
def cable(attic, relist):
    from sparsp_core.engine import pools

    with contextlib.closing(Cable(attic.port)) as made:
        relist(attic=attic.entry | {"address": made.address})
        yield made
        pools.release()
