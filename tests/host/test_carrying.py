"""Patches inside the network give stock's result on two workers, on the best layout that their trial allows."""

import os
import sys
from pathlib import Path

import pytest
import torch

from sparsp_core.errors import InputError
from sparsp_core.planner import planner
from testkit import in_process, random_models
from tests.host import test_families
from tests.host.kit import (
    blocks,
    by_device,
    context_windows,
    empty,
    error,
    job,
    load,
    load_wan,
    model_path,
    node,
    ours,
    pool,
    randn,
    stock,
    text,
    with_lora,
)

PACK = Path(__file__).with_name("patch_pack")


@pytest.fixture(scope="module", autouse=True)
def pack(comfy_base):
    from sparsp_core.engine import pools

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
    from sparsp_core.ui import progress

    return progress.runs[""].state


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
    ("attends_across_branches", {}, "together"),
    ("across_tokens", {}, "whole"),
    ("across_tokens", {"least": 100}, "whole"),
    ("late_across_tokens", {}, "whole"),
    ("own_attention", {}, "whole"),
    ("one_head", {}, "whole"),
    ("late_state", {}, "stock"),
    ("hooks_itself", {}, "split"),
    ("swaps_a_method", {}, "split"),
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
    from sparsp_core.engine import pools

    workers = []
    for gain in (2.0, 4.0):
        inputs = job(patched("EasyCache", patched("guide", patched("kernel", model, gain=gain)), **CACHE), empty(3))
        got, state = on_pool(inputs, pool=pool(2))
        assert error(got, stock(inputs)) < 1e-4
        workers.append([process.pid for handle in pools.warm_pools() for process in handle.pool.processes])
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


@pytest.mark.real_card
def test_the_workers_compile_their_layers(model):
    plain = patched("sees_compiling", model)
    inputs = job(patched("TorchCompileModel", plain, backend="eager"), empty(3), steps=2, cfg=1.0)
    got, state = on_pool(inputs)
    assert error(got, stock(inputs)) < 1e-4 < 1e-3 < error(got, stock(inputs, model=plain))
    assert outcome(state) == "split", state["text"]
    assert error(ours(inputs, pool=pool(1, 2)).samples, got) < 1e-4


def test_the_planner_is_told_the_speed_of_an_override(model, monkeypatch):
    rates, choose = [], planner.choose
    monkeypatch.setattr(planner, "choose", lambda *given: rates.append(given[1][0].attention_flops) or choose(*given))
    for each in (model, patched("no_attention", model)):
        on_pool(job(each, empty(21, 12, 12), steps=1, cfg=1.0))
    assert rates[-1] > 2 * rates[0]  # it does no work at all, so the real ratio is in the hundreds


def test_the_note_names_the_guilty_node_by_its_title(model, monkeypatch):
    from sparsp_core.patches import titles

    kinds = ("guide", "across_tokens")
    graph = {kind: {"class_type": f"Test {kind}", "inputs": {}, "_meta": {"title": f"My {kind}"}} for kind in kinds}
    monkeypatch.setattr(titles, "running_graph", lambda: graph)
    _, state = on_pool(job(patched("across_tokens", patched("guide", model)), empty(3), cfg=1.0))
    assert '"My across_tokens" works across' in state["text"]
    assert "guide" not in state["text"]


def test_without_cloudpickle_only_a_patch_loses_the_pool(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    monkeypatch.delitem(sys.modules, "sparsp_core.patches.pickles", raising=False)
    assert outcome(on_pool(job(model, empty(3)))[1]) == "split"
    inputs = job(patched("kernel", model), empty(3))
    got, state = on_pool(inputs)
    assert error(got, stock(inputs)) < 1e-4
    assert "requirements.txt" in state["text"]


def lora_hook(weights, seed, *later_strengths):
    random_models.save(random_models.lora(weights, seed), model_path("loras", f"hook_{seed}"))
    hooks = node("CreateHookLoraModelOnly", lora_name=f"hook_{seed}.safetensors", strength_model=3.0)
    keyframes = node("CreateHookKeyframesFromFloats", floats_strength=[1.0, *later_strengths], end_percent=0.5)
    return node("SetHookKeyframes", hooks=hooks, hook_kf=keyframes) if later_strengths else hooks


def test_each_prompt_has_its_own_hooks_on_the_pool():
    weights = random_models.wan(heads=2, layers=2)
    model = with_lora(load("hooked", weights), weights, 1)
    hooked = {"positive": text(1, hooks=lora_hook(weights, 2, -1.0)), "negative": text(2, hooks=lora_hook(weights, 3))}
    got, state = on_pool(inputs := job(model, empty(7), steps=4, **hooked))
    assert error(got, stock(inputs)) < by_device(1e-4, 2e-3)  # on a card, stock merges hooks in fp32 and LoRAs in fp16
    assert outcome(state) == "split", state["text"]
    assert error(got, stock(inputs, positive=text(1, hooks=lora_hook(weights, 2)))) > 1e-3


def test_hooks_on_quantised_weights_run_as_stock():
    weights = random_models.wan(heads=1, layers=1)
    model = load("hooked_fp8", weights, weight_dtype="fp8_e4m3fn")
    got, state = on_pool(inputs := job(model, empty(3), positive=text(1, hooks=lora_hook(weights, 2))))
    assert error(got, stock(inputs)) < 1e-4 < error(got, stock(inputs, positive=text(1)))
    assert "hooks on quantised weights" in state["text"]


@pytest.mark.parametrize("source", ["model", "lora"])
def test_the_attention_that_a_file_names_serves_its_modules(source):
    """Stock's side has the same kernels as overrides, since these hosts' networks do not ask for them."""
    model = load_wan(f"prefers_{source}", heads=2, layers=2)
    inputs = job(patched("overrides_in_modules", model), empty(7))
    wanted, plain = stock(inputs), stock(inputs, model=model)
    inputs["model"] = patched("names_kernels", model, in_the_model=source == "model")
    got, state = on_pool(inputs)
    assert max(error(got, wanted), error(ours(inputs).samples, wanted)) < 1e-4 < 1e-3 < error(got, plain)
    assert outcome(state) == "split", state["text"]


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


AROUND_CALLS = {
    "EasyCache": CACHE,
    "LazyCache": CACHE,
    "SkipLayerGuidanceDiT": SLG,
    "SkipLayerGuidanceDiTSimple": SLG,
    "counts_its_calls": {},
    "installs_at_each_step": {},
}


@pytest.mark.parametrize("kind", AROUND_CALLS)
def test_each_block_has_its_own_state_of_a_patch_around_the_calls(model, kind):
    """Blocks that do not see each other are separate clips, each with a fresh node."""
    latents, sigmas = randn(1, 16, 4, 4, 6), torch.tensor([0.9, 0.8, 0.7, 0.6, 0.4, 0])
    sampler = node("KSamplerSelect", sampler_name="euler_cfg_pp" if kind.endswith("Cache") else "heun")
    shared = {"positive": text(1), "negative": text(2), "cfg": 2.0, "sigmas": sigmas, "sampler": sampler}

    def apart(of):
        halves = [{"model": of(), "latent_image": {"samples": half}} for half in latents.split(2, 2)]
        return torch.cat([node("SamplerCustom", **shared, **h, add_noise=False)[0]["samples"] for h in halves], 2)

    inputs = shared | {"model": patched(kind, model, **AROUND_CALLS[kind]), "latent_image": {"samples": latents}}
    settings = {"noise": node("DisableNoise"), "blocks": blocks("blend", 2, 0, lead_in=False)}
    got = ours(inputs, "SparSPSamplerCustom", **settings).samples
    assert error(got, apart(lambda: patched(kind, model, **AROUND_CALLS[kind]))) < 1e-4
    assert error(got, apart(lambda: model)) > 1e-3


def test_skip_layer_guidance_over_overlapping_windows_equals_stock_context_windows(model):
    inputs = job(patched("SkipLayerGuidanceDiT", patched("kernel", model), **SLG), empty(10))
    got = ours(inputs, pool=pool(1, 2), blocks=blocks(noise_mode="independent", lead_in=False))
    assert error(got.samples, stock(inputs, model=context_windows(inputs["model"], 6, 2))) < 1e-4
    with pytest.raises(InputError, match=r"SkipLayerGuidanceDiT.*lookahead_latents to 0"):
        ours(inputs, blocks=blocks("paper", 3, 2, lookahead_latents=2))


def test_wrappers_around_the_sampling_run_once_for_each_expert_and_see_its_steps(model, capsys):
    high, low = (patched("EasyCache", patched("previews", model, name=name), **CACHE) for name in ("high", "low"))
    inputs = job(high, empty(3), steps=6)
    got = ours(inputs, low_noise_model=low, switch_step=4).samples
    shown = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("high", "low"))]
    assert shown[4:] == [
        *("high begins", "high 0", "high 1", "high 2", "high 3", "low begins", "low 0", "low 1"),
        *("low ends", "high ends"),
    ]
    inputs["noise_seed"] = inputs.pop("seed")
    first = node("KSamplerAdvanced", **inputs, end_at_step=4, return_with_leftover_noise="enable")
    inputs |= {"model": low, "latent_image": first, "add_noise": "disable"}
    assert error(got, node("KSamplerAdvanced", **inputs, start_at_step=4)["samples"]) < 1e-4


def test_the_sampler_refuses_state_inside_the_network(model):
    with pytest.raises(InputError, match=r"state_on_modules keeps state.*SparSP Model"):
        ours(job(patched("state_on_modules", model), empty(10)), blocks=blocks())


def test_the_journal_tells_patches_and_their_values_apart(model, monkeypatch):
    from sparsp_core.sampling import journals as on_disk

    def identity(of):
        with pytest.raises(LookupError) as found:
            ours(job(of, empty(3)))
        return found.value.args[0]

    def journal(_, identity):
        raise LookupError(identity)

    monkeypatch.setattr(on_disk, "Journal", journal)
    cases = [("kernel", {}), ("kernel", {"gain": 2.0}), ("guide", {}), ("injected", {}), ("switch", {})]
    cases += [("EasyCache", {}), ("EasyCache", CACHE), ("counts_its_calls", {}), ("counts_its_calls", {"gain": 2.0})]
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


@pytest.mark.newer
def test_stock_nag_on_hunyuan_equals_stock():
    in_process.load(Path(os.environ["COMFYUI_DIR"], "comfy_extras", "nodes_nag.py"))
    plain = test_families.model_of("hunyuan")
    positive, negative = (text(seed, 64, pooled_output=randn(1, 768), guidance=6.0) for seed in (1, 2))
    inputs = job(patched("NAGuidance", plain), empty(3), positive=positive, negative=negative, cfg=1.0)
    wanted = stock(inputs)
    got, state = on_pool(inputs)
    assert error(got, wanted) < 1e-4
    assert error(got, stock(inputs, model=plain)) > 1e-3
    assert outcome(state) == "together", state["text"]
