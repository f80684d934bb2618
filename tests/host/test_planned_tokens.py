"""The plan counts the tokens that the workers are really given."""

import dataclasses

import pytest

from sparsp_core.planner import planner
from tests.host import variants
from tests.host.kit import blocks, ours, randn
from tests.host.with_sound import case, with_h3_guide, with_ltx_guide


def h3(latents):
    inputs = case("minimax", latents)
    picture = {"kind": "image", "latent_h": 6, "latent_w": 8, "latent": randn(1, 24, 1, 6, 8)}
    inputs["positive"][0][1]["minimax_refs"] = [picture] * 9
    return with_h3_guide(inputs, 9, randn(1, 24, 2, 4, 4), randn(1, 32, 2, 9))


CASES = {
    "h3 whole": lambda: h3(7),
    "h3": lambda: h3(27) | {"blocks": blocks("auto", 10, 7)},
    "ltx whole": lambda: with_ltx_guide(case("ltx", 4), 0, 3),
    "ltx": lambda: with_ltx_guide(case("ltx", 10), 0, 7) | {"blocks": blocks("chain")},
    "scail": lambda: variants.case("scail2", length=25) | {"blocks": blocks("chain", 3, 2)},
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.newer] * ("ltx" not in n)) for n in CASES])
def test_references_guides_and_poses_are_counted_in_each_window(name, monkeypatch):
    from sparsp_core.engine import patch_sync

    planned, given, choose, items = [], [], planner.choose, patch_sync.split_call
    monkeypatch.setattr(planner, "choose", lambda work, *rest: planned.append(work) or choose(work, *rest))
    monkeypatch.setattr(patch_sync, "split_call", lambda *args: given.append(args[:2]) or items(*args))
    ours(CASES[name](), cfg=1.0, steps=1)
    work = planned[-1]
    assert work.most_tokens != dataclasses.replace(work, extra=()).most_tokens
    assert len(given) == len(work.plan.windows)
    for window, (model, inputs) in enumerate(given):
        guides = inputs["keyframe_idxs"].shape[2] if "keyframe_idxs" in inputs else 0
        divided = model.adapter.grid(inputs).tokens + model.adapter.further_tokens(inputs)
        assert work.tokens(window) == (divided, guides)
