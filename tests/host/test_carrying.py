"""Patches inside the network give stock's result on two workers, on the best layout that their trial allows."""

import sys
from pathlib import Path

import pytest
import torch

from scripts import in_process
from sparsp_core.errors import InputError
from sparsp_core.plan import planner
from tests.host import test_families
from tests.host.kit import blocks, context_windows, empty, error, job, load_wan, node, ours, pool, stock, text

PACK = Path(__file__).with_name("patch_pack")


@pytest.fixture(scope="module", autouse=True)
def pack(comfy_base):
    from sparsp_core.host.engine import pools

    in_process.load(PACK)
    pools.close_idle()  # workers take the path that they start with
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PACK / "kernels")
        yield


@pytest.fixture(scope="module")
def model(pack):
    return load_wan("two_heads", heads=2, layers=2)


def patched(kind, model, **values):
    return node(kind if kind[0].isupper() else f"Test {kind}", model=model, **values)


def shown():
    from sparsp_core.host.ui import live

    return live.runs[""].state


def on_pool(inputs, after=lambda model: model, **sockets):
    """The latents, and what the node then shows."""
    model = after(node("SparSPModel", model=inputs["model"], **{"pool": pool(1, 2), **sockets}))
    return stock(inputs, model=model), shown()


def outcome(state):
    if "report" not in state:
        return "stock"
    if "stays on one card" in state["text"]:
        return "whole"
    assert all(worker["kv_bytes"] for worker in state["report"]["workers"])
    return "together" if "in one batch" in state["text"] else "split"


SLG = {"double_layers": "1", "single_layers": "", "start_percent": 0.0, "end_percent": 0.5}
CACHE = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0}
CASES = [
    ("kernel", {}, "split"),
    ("sparse_kernel", {}, "split"),
    ("guide", {}, "split"),
    ("efficient_sage", {}, "split"),
    ("switch", {}, "split"),
    ("injected", {}, "split"),
    ("steered_by_a_wrapper", {}, "split"),
    ("EasyCache", CACHE, "split"),
    ("LazyCache", CACHE, "split"),
    ("SkipLayerGuidanceDiT", SLG, "split"),
    ("SkipLayerGuidanceDiTSimple", SLG, "split"),
    ("across_branches", {}, "together"),
    ("across_tokens", {}, "whole"),
    ("across_tokens", {"least": 100}, "whole"),
    ("late_across_tokens", {}, "whole"),
    ("own_attention", {}, "whole"),
    ("one_head", {}, "whole"),
    ("late_state", {}, "stock"),
    ("hooks_itself", {}, "stock"),
    ("locked", {}, "stock"),
]


@pytest.mark.parametrize(("kind", "values", "expected"), CASES, ids=[case[0] for case in CASES])
def test_a_patch_gives_stocks_result(model, kind, values, expected):
    inputs = job(model, empty(7), steps=4)
    wanted = stock(inputs, model=patched(kind, model, **values))
    got, state = on_pool(inputs, lambda pooled: patched(kind, pooled, **values))
    assert error(got, wanted) < 1e-4 < 1e-3 < error(got, stock(inputs))
    assert outcome(state) == expected, state["text"]
    assert expected == "split" or kind in state["text"]


def test_state_on_the_modules_is_left_to_stock():
    first, second = (patched("state_on_modules", load_wan("kept", heads=1, layers=2)) for _ in range(2))
    got, state = on_pool(job(first, empty(3)))
    assert error(got, stock(job(second, empty(3)))) < 1e-4
    assert "keeps state" in state["text"]


def test_patches_compose_over_stages_and_a_change_sends_no_weights(model):
    from sparsp_core.host.engine import pools

    workers = []
    for gain in (2.0, 4.0):
        inputs = job(patched("EasyCache", patched("guide", patched("kernel", model, gain=gain)), **CACHE), empty(3))
        got, state = on_pool(inputs, pool=pool(2))
        assert error(got, stock(inputs)) < 1e-4
        workers.append([process.pid for warm in pools._pools.values() for process in warm.pool.processes])
    assert state["report"]["traffic"]["weight_bytes"] == 0
    assert workers[0] == workers[1]


@pytest.mark.parametrize("family", test_families.NAMES)
@pytest.mark.parametrize("kind", ["kernel", "EasyCache"])
def test_an_override_and_a_step_cache_work_on_every_family(family, kind):
    prompt, latent = test_families.FAMILIES[family][1]("image", 3, 3)
    model = patched(kind, test_families.model_of(family), **(CACHE if kind == "EasyCache" else {}))
    wanted = test_families.sample(model, prompt, latent)
    got = test_families.sample(node("SparSPModel", model=model, pool=pool(1, 2)), prompt, latent)
    assert max(map(error, got, wanted)) < 1e-4
    state = shown()
    assert outcome(state) == "split", state["text"]


def test_the_workers_compile_their_layers(model):
    plain = patched("sees_compiling", model)
    inputs = job(patched("TorchCompileModel", plain, backend="eager"), empty(3), steps=2, cfg=1.0)
    got, state = on_pool(inputs)
    assert error(got, stock(inputs)) < 1e-4 < 1e-3 < error(got, stock(inputs, model=plain))
    assert outcome(state) == "split", state["text"]


def test_the_planner_is_told_the_speed_of_an_override(model, monkeypatch):
    rates, choose = [], planner.choose
    monkeypatch.setattr(planner, "choose", lambda *given: rates.append(given[1][0].attention_flops) or choose(*given))
    for each in (model, patched("no_attention", model)):
        on_pool(job(each, empty(21, 12, 12), steps=1, cfg=1.0))
    assert rates[-1] > 2 * rates[0]  # it does no work at all, so the real ratio is in the hundreds


def test_the_note_names_the_guilty_node_by_its_title(model, monkeypatch):
    from sparsp_core.host.model import titles

    kinds = ("guide", "across_tokens")
    graph = {kind: {"class_type": f"Test {kind}", "inputs": {}, "_meta": {"title": f"My {kind}"}} for kind in kinds}
    monkeypatch.setattr(titles, "running_graph", lambda: graph)
    _, state = on_pool(job(patched("across_tokens", patched("guide", model)), empty(3), cfg=1.0))
    assert '"My across_tokens" works across' in state["text"]
    assert "guide" not in state["text"]


def test_without_cloudpickle_only_a_patch_loses_the_pool(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    monkeypatch.delitem(sys.modules, "sparsp_core.host.model.pickles", raising=False)
    assert outcome(on_pool(job(model, empty(3)))[1]) == "split"
    inputs = job(patched("kernel", model), empty(3))
    got, state = on_pool(inputs)
    assert error(got, stock(inputs)) < 1e-4
    assert "requirements.txt" in state["text"]


def test_hooks_run_as_stock(model):
    import comfy.hooks

    hook = comfy.hooks.TransformerOptionsHook({"rope_options": {"scale_t": 3.0}})
    (hooks := comfy.hooks.HookGroup()).add(hook)
    inputs = job(model, empty(3), positive=text(1, hooks=hooks))
    got, state = on_pool(inputs)
    assert error(got, stock(inputs)) == 0
    assert "positive has hooks" in state["text"]


def test_the_users_attention_serves_the_dense_steps_of_a_pattern(model):
    inputs = job(patched("kernel", model), empty(7))
    got, _ = on_pool(inputs, attention=node("SparSPAttention", pattern="radial", dense_steps=1.0))
    assert error(got, stock(inputs)) < 1e-4
    with pytest.raises(InputError, match=r"sparse_kernel makes attention sparse.*Keep one"):
        on_pool(job(patched("sparse_kernel", model), empty(3)), attention=node("SparSPAttention", pattern="radial"))


@pytest.mark.parametrize("kind", ["kernel", "switch", "injected", "late_across_tokens"])
def test_the_sampler_takes_patches_by_blocks(model, kind):
    inputs = job(patched(kind, model), empty(10))
    got = ours(inputs, pool=pool(1, 2), blocks=blocks(noise_mode="independent", lead_in=False))
    assert error(got.samples, stock(inputs, model=context_windows(inputs["model"], 6, 2))) < 1e-4
    assert got.report["layout"]["lanes"] == (2 if kind == "late_across_tokens" else 1)


def test_the_sampler_refuses_state_inside_the_network(model):
    with pytest.raises(InputError, match=r"state_on_modules keeps state.*SparSP Model"):
        ours(job(patched("state_on_modules", model), empty(10)), blocks=blocks())


def test_the_journal_tells_patches_and_their_values_apart(model, monkeypatch):
    from sparsp_core.host.sampling import run

    def identity(of):
        with pytest.raises(LookupError) as found:
            ours(job(of, empty(3)))
        return found.value.args[0]

    def journal(_, identity):
        raise LookupError(identity)

    monkeypatch.setattr(run, "Journal", journal)
    cases = [("kernel", {}), ("kernel", {"gain": 2.0}), ("guide", {}), ("injected", {}), ("switch", {})]
    first, again = ([identity(patched(kind, model, **values)) for kind, values in cases] for _ in range(2))
    assert first == again
    assert len({identity(model), *first}) == len(cases) + 1


@pytest.mark.newer
def test_a_guider_with_two_models_has_both_on_the_pool(model, monkeypatch):
    import comfy.model_management

    other = patched("guide", load_wan("negative", heads=2, layers=2, seed=5))

    def sample(first):
        guider = node("DualModelGuider", model=first, model_negative=other, positive=text(1), negative=text(2))
        inputs = {"sampler": node("KSamplerSelect"), "sigmas": torch.tensor([1, 0.6, 0]), "latent_image": empty(3)}
        return node("SamplerCustomAdvanced", guider=guider, noise=node("RandomNoise"), **inputs)[0]["samples"]

    wanted = sample(model)
    monkeypatch.setattr(comfy.model_management, "load_models_gpu", lambda *_, **__: pytest.fail("a model was loaded"))
    assert error(sample(node("SparSPModel", model=model, pool=pool(1, 2))), wanted) < 1e-4
