"""link_precision from the node to the workers, against stock."""

import pytest

from sparsp_core import toy
from sparsp_core.planner import planner
from tests.host.kit import empty, error, job, node, ours, pool, stock


@pytest.mark.parametrize(("stages", "exchange"), [(2, "auto"), (1, "routed"), (1, "ulysses")])
def test_int8_stays_near_stock_and_the_next_run_is_exact_again(stages, exchange, monkeypatch):
    monkeypatch.setattr(planner, "relative", lambda *_: [1, 1])  # the bytes depend on the shares
    model, (prompt, _) = node("UNETLoader", unet_name=toy.MODEL_FILE.name), node("SparSPToyPrompt")
    inputs = job(model, empty(16, 8, 8), positive=prompt, negative=prompt, cfg=1.0)
    packed, exact = (
        ours(inputs, pool=pool(stages, 2 // stages, exchange=exchange, link_precision=each))
        for each in ("int8", "exact")
    )
    expected = stock(inputs)
    assert error(exact.samples, expected) < 1e-4 < error(packed.samples, expected) < 0.04
    assert packed.report["traffic"]["kv_bytes"] == exact.report["traffic"]["kv_bytes"] * 9 / 32  # of fp32
