"""Ways to disturb a run at a chosen moment."""

import contextlib
import shutil

import pytest

from sparsp_core.pool import pool as pool_module
from tests.host.kit import ours


@pytest.fixture
def journals(comfy_base):
    root = comfy_base / "user" / "__sparsp" / "journals"
    shutil.rmtree(root, ignore_errors=True)
    return root


@contextlib.contextmanager
def before(op, count, act):
    """Call `act` with the pool and the arguments, ahead of these requests of one kind."""
    submit, seen = pool_module.Pool.submit, []

    def watched(self, workers, request):
        if type(request).__name__ == op:
            seen.append(op)
            if len(seen) in (count if isinstance(count, tuple) else (count,)):
                act(self, request)
        return submit(self, workers, request)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool_module.Pool, "submit", watched)
        yield


def cancel(*_):
    import comfy.model_management

    comfy.model_management.interrupt_current_processing()


def cancelled(inputs, op, count, **more):
    import comfy.model_management

    with before(op, count, cancel), pytest.raises(comfy.model_management.InterruptProcessingException):
        ours(inputs, **more)
