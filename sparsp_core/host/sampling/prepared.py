"""The callbacks that a stock sampler runs before and after sampling, for the SparSP samplers."""

import contextlib
from collections.abc import Iterator, Sequence

from sparsp_core.host.model.model import Model
from sparsp_core.worker import switches


@contextlib.contextmanager
def prepared(models: Sequence[Model]) -> Iterator[None]:
    """Experts take turns within a run, so each keeps the switches that its own callbacks have changed."""
    usual = switches.read()
    with contextlib.ExitStack() as stack:
        for model in models:
            if model.patcher.get_all_callbacks("on_pre_run"):
                stack.callback(model.patcher.cleanup)
                model.patcher.pre_run()
                model.switches = {name: value for name, value in switches.read().items() if value != usual.get(name)}
                switches.apply(usual)
        yield
