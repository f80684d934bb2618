"""Patches that a MODEL does not list, that mix faintly or that hide their state end in stock's result or a refusal."""

import contextlib
import copy
import os
import random
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

from sparsp_core.errors import InputError
from testkit import in_process
from tests.host import test_controlnets, test_families, variants
from tests.host.faults import cancelled
from tests.host.kit import blocks, empty, error, job, load_wan, node, ours, pool, pooled, randn, stock, text
from tests.host.test_carrying import CACHE, on_pool, outcome, pack, shown  # noqa: F401

PARTS = Path(__file__).with_name("parts_pack")


@pytest.fixture(scope="module")
def parts(pack):  # noqa: F811
    in_process.load(PARTS)
    return next(m for m in list(sys.modules.values()) if vars(m).get("__file__") == str(PARTS / "__init__.py"))


@pytest.fixture(scope="module")
def model(parts):
    return load_wan("six_layers", heads=2, layers=6)


def both_ways(parts, model, sample=lambda inputs: on_pool(inputs)[0], **chosen):
    """Ours and stock's, each with a new patch. There are 105 tokens."""
    results = []
    for run in (sample, stock):
        with contextlib.ExitStack() as undo:
            results.append(run(job(parts.patched(undo, model, **chosen), empty(7), steps=2)))
    return results


@pytest.mark.parametrize("attached", ["hook", "instance", "class", "subclass", "head", "forward_orig"])
def test_a_patch_that_the_model_does_not_list_runs_on_the_workers_until_it_is_undone(parts, model, attached):
    got, expected = both_ways(parts, model, attached=attached)
    assert outcome(shown()) == "split", shown()["text"]
    plain = job(model, empty(7), steps=2)
    assert max(error(got, expected), error(on_pool(plain)[0], stock(plain))) < 1e-4 < 1e-2 < error(got, stock(plain))


def _doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("comfy.ldm.wan.model", "sinusoidal_embedding_1d"),
        ("torch.nn.functional", "scaled_dot_product_attention"),
        ("rope_embedder", "theta"),
        ("blocks.2.norm1", "eps"),
        ("blocks.2", "norm2"),
    ],
)
def test_a_replaced_function_attribute_or_module_reaches_the_workers(model, owner, name):
    network, inputs = model.get_model_object("diffusion_model"), job(model, empty(7), steps=2)
    owner = sys.modules.get(owner) or network.get_submodule(owner)
    earlier = getattr(owner, name)
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, owner, name, earlier)
        setattr(owner, name, {"theta": 3.0, "eps": 1.0, "norm2": torch.nn.Tanh()}.get(name) or _doubled(earlier))
        (got, state), expected = on_pool(inputs), stock(inputs)
    assert outcome(state) == "split", state["text"]
    assert max(error(got, expected), error(on_pool(inputs)[0], stock(inputs))) < 1e-4 < 1e-3 < error(got, stock(inputs))


@pytest.mark.parametrize("keeps", ["a layer's result", "its own layers"])
def test_a_forward_that_works_between_the_layers_runs_as_stock(model, keeps):
    network = model.get_model_object("diffusion_model")

    def forward_orig(*args, transformer_options, **kwargs):
        hooks, seen = transformer_options.get("patches_replace", {}).get("dit", {}), []

        def third(given, extra):
            run = hooks.get(("double_block", 2)) if keeps == "a layer's result" else None
            seen.append((out := run(given, extra) if run else extra["original_block"](given))["img"][..., 0].std())
            return out

        options = transformer_options | {"patches_replace": {"dit": hooks | {("double_block", 2): third}}}
        return type(network).forward_orig(network, *args, transformer_options=options, **kwargs) * seen[0]

    with mock.patch.object(network, "forward_orig", forward_orig):
        (got, state), expected = on_pool(inputs := job(model, empty(7), steps=2)), stock(inputs)
    assert error(got, expected) < 1e-4
    assert "does work between its layers" in state["text"]


@pytest.mark.newer
@pytest.mark.parametrize("change", ["hook", "attribute", "module"])
def test_a_change_to_a_side_network_runs_as_stock(change):
    inputs = test_controlnets.uni3c()
    (patch,) = inputs["model"].model_options["transformer_options"]["patches"]["double_block"]
    layer = patch.model_patch.model.controlnet_blocks[0]
    with {
        "hook": lambda: layer.ffn.register_forward_hook(lambda *call: -call[2]),
        "attribute": lambda: mock.patch.object(layer.norm2.norm, "eps", 100.0),
        "module": lambda: mock.patch.dict(layer.norm2._modules, {"silu": torch.nn.Tanh()}),
    }[change]():
        got, state = on_pool(inputs)
        assert error(got, stock(inputs)) < 1e-4
    assert error(got, stock(inputs)) > 1e-3
    assert "changed a ControlNet" in state["text"]


def with_override(model, function):
    (model := model.clone()).model_options["transformer_options"]["optimized_attention_override"] = function
    return model


def test_a_librarys_setting_is_carried_but_not_its_cache_or_what_it_knows_of_its_card(model):
    import tuned_kernel

    inputs, results = job(with_override(model, tuned_kernel.attend), empty(7), steps=2), []
    for gain in (3.0, 1.0):
        with mock.patch.object(tuned_kernel, "GAIN", gain):
            results.append(stock(inputs))
            got, state = on_pool(inputs)
        assert error(got, results[-1]) < 1e-4
        assert outcome(state) == "split", state["text"]
    assert error(*results) > 1e-2


def test_a_librarys_computed_global_that_a_node_has_set_is_carried(parts, model):
    assert error(*both_ways(parts, model, place="computed global")) < 1e-4
    assert outcome(shown()) == "split", shown()["text"]


@pytest.mark.parametrize("when", ["at a later step", "in a later layer"])
def test_mixing_that_needs_the_real_size_is_found_without_a_branch(model, when):
    def layer(own):
        def run(args, extra):
            x, late = extra["original_block"](args)["img"], own.late or args["transformer_options"]["sigmas"] < 0.99
            return {"img": x + float(x.shape[1] > 100) * float(torch.as_tensor(late).all()) * x.roll(1, 1)}

        def by_layer(args, extra):
            x = extra["original_block"](args)["img"]
            return {"img": x + (x.shape[1] > 100) * own.late * x.roll(1, 1)}

        return run if when == "at a later step" else by_layer

    model = model.clone()
    for index in range(6):
        own = types.SimpleNamespace(late=when == "in a later layer" and index == 4)
        model.set_model_patch_replace(layer(own), "dit", "double_block", index)
    got, state = on_pool(inputs := job(model, empty(7), steps=2))
    assert error(got, stock(inputs)) < 1e-4
    assert outcome(state) == "whole", state["text"]


@pytest.mark.newer
@pytest.mark.parametrize("by", ["its class", "a wrapper"])
def test_a_change_to_h3s_layout_reaches_the_workers(monkeypatch, by):
    from comfy.ldm.minimax.model import PackedLayout

    def moved(layout):
        layout.position_ids = layout.position_ids * 3

    def init(self, *args, original=PackedLayout.__init__, **kwargs):
        original(self, *args, **kwargs)
        moved(self)

    def wrapper(executor, *args, minimax_payload, **kwargs):
        moved(layout := copy.copy(minimax_payload["layout"]))
        return executor(*args, minimax_payload=minimax_payload | {"layout": layout}, **kwargs)

    model, given = test_families.model_of("minimax").clone(), test_families.FAMILIES["minimax"][1]("image", 3, 3)
    plain = test_families.sample(model, *given)
    if by == "a wrapper":
        model.add_wrapper("diffusion_model", wrapper)
    else:
        monkeypatch.setattr(PackedLayout, "__init__", init)
    got = test_families.sample(node("SparSPModel", model=model, pool=pool(1, 2)), *given)
    assert outcome(shown()) == "split", shown()["text"]
    assert max(map(error, got, test_families.sample(model, *given))) < 1e-4 < 1e-3 < max(map(error, got, plain))


@pytest.fixture(scope="module")
def in_bf16(model):
    return node("ModelComputeDtype", model=model, dtype="bf16")


@pytest.mark.parametrize(
    ("mixes", "attached", "expected"),
    [
        ("nothing", "object patch", "split"),
        ("tokens faintly", "object patch", "whole"),
        ("branches faintly", "object patch", "together"),
        ("branches faintly", "head", "together"),
        ("tokens above a size", "object patch", "whole"),
        ("tokens above a size", "hook", "whole"),
    ],
)
def test_faint_or_late_mixing_is_found_in_bf16(parts, in_bf16, mixes, attached, expected):
    with contextlib.ExitStack() as undo:
        _, state = on_pool(job(parts.patched(undo, in_bf16, mixes=mixes, attached=attached), empty(7), steps=1))
    assert outcome(state) == expected, state["text"]


def test_a_kernel_that_quantises_neighbours_together_keeps_its_layout(in_bf16):
    import tuned_kernel

    assert outcome(on_pool(job(with_override(in_bf16, tuned_kernel.quantised), empty(7), steps=1))[1]) == "split"


@pytest.mark.parametrize("name", variants.named())
def test_a_kernel_keeps_its_layout_in_bf16_on_every_variant(parts, name):
    import tuned_kernel

    inputs = variants.case(name) | {"steps": 1}
    inputs["model"] = with_override(
        node("ModelComputeDtype", model=inputs["model"], dtype="bf16"), tuned_kernel.quantised
    )
    assert outcome(on_pool(inputs)[1]) == "split", shown()["text"]


@pytest.mark.parametrize("family", test_families.NAMES)
def test_a_kernel_keeps_its_layout_in_bf16_on_every_family(parts, family):
    import tuned_kernel

    model = with_override(
        node("ModelComputeDtype", model=test_families.model_of(family), dtype="bf16"), tuned_kernel.quantised
    )
    test_families.sample(
        node("SparSPModel", model=model, pool=pool(1, 2)), *test_families.FAMILIES[family][1]("image", 5, 5)
    )
    assert outcome(shown()) == "split", shown()["text"]


def test_an_override_that_mixes_the_queries_of_cross_attention_faintly_is_found(in_bf16):
    def mixing(attend, q, k, *args, **kwargs):
        out = attend(q, k, *args, **kwargs)
        return out if q.shape == k.shape else out + 0.05 * out.roll(1, 1)

    assert outcome(on_pool(job(with_override(in_bf16, mixing), empty(7), steps=1))[1]) == "whole"


@pytest.mark.parametrize("fault", ["gave NaN", "ran out of memory"])
def test_a_trial_that_could_not_run_has_not_passed(model, fault):
    host = os.getpid()

    def forward(module, x):
        out = type(module).forward(module, x)
        if x.shape[1] <= 100:
            return out * torch.nan if fault == "gave NaN" else out
        if os.getpid() != host and fault != "gave NaN":
            raise MemoryError
        return out + x.roll(1, 1)

    ffn = (model := model.clone()).get_model_object("diffusion_model.blocks.0.ffn")
    model.add_object_patch("diffusion_model.blocks.0.ffn.forward", types.MethodType(forward, ffn))
    got, state = on_pool(inputs := job(model, empty(7), steps=1))
    assert error(got, stock(inputs)) < 1e-4
    assert fault in state["text"]


@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("hunyuan", "double_blocks.0.txt_mlp"),
        pytest.param("ltx2", "transformer_blocks.0.audio_ff", marks=pytest.mark.newer),
    ],
)
def test_mixing_of_branches_in_the_text_or_the_sound_is_found(family, path):
    model, given = test_families.model_of(family), test_families.FAMILIES[family][1]("text", 3, 3)
    given[0][0][1].pop("guidance", None)  # with it there is one branch
    given[0][0][1].pop("attention_mask", None)
    module = model.get_model_object(f"diffusion_model.{path}")
    with module.register_forward_hook(lambda *call: 3 * call[2] - 2 * call[2].flip(0)):
        got = test_families.sample(node("SparSPModel", model=model, pool=pool(1, 2)), *given)
        assert outcome(shown()) == "together", shown()["text"]
        assert max(map(error, got, test_families.sample(model, *given))) < 1e-4


@pytest.mark.parametrize("state", ["library", "library's cache", "large tensor", "order in a tensor"])
def test_hidden_state_inside_the_network_is_left_to_stock(parts, model, state):
    assert error(*both_ways(parts, model, state=state)) < 1e-4
    assert "keeps state" in shown()["text"]


def test_a_large_tensor_that_a_wrapper_refills_is_sent_again(model):
    gains, ffn = torch.ones(100_000), (model := model.clone()).get_model_object("diffusion_model.blocks.0.ffn")

    def refill(apply, args):
        gains.fill_(float(args["timestep"][0]) ** 8)
        return apply(args["input"], args["timestep"], **args["c"])

    model.set_model_unet_function_wrapper(refill)
    model.add_object_patch(
        "diffusion_model.blocks.0.ffn.forward", lambda x: type(ffn).forward(ffn, x) * float(gains[-1])
    )
    got, state = on_pool(inputs := job(model, empty(7)))
    assert error(got, stock(inputs)) < 1e-4
    assert outcome(state) == "split", state["text"]


@pytest.mark.parametrize("state", ["global", "class", "library"])
def test_each_window_has_its_own_globals_of_a_wrapper(parts, model, state):
    latents, sigmas = randn(1, 16, 4, 4, 6), torch.tensor([0.9, 0.7, 0.4, 0])
    shared = {"positive": text(1), "negative": text(2), "cfg": 2.0, "sigmas": sigmas, "sampler": node("KSamplerSelect")}

    def sampled(sample, part):
        with contextlib.ExitStack() as undo:
            patched = parts.patched(undo, model, attached="wrapper", state=state)
            return sample(shared | {"model": patched, "latent_image": {"samples": part}})

    settings = {"noise": node("DisableNoise"), "blocks": blocks("blend", 2, 0, lead_in=False)}
    got = sampled(lambda inputs: ours(inputs, "SparSPSamplerCustom", **settings).samples, latents)
    apart = [
        sampled(lambda i: node("SamplerCustom", **i, add_noise=False)[0]["samples"], half)
        for half in latents.split(2, 2)
    ]
    assert error(got, torch.cat(apart, 2)) < 1e-4


def test_a_wrapper_that_swaps_a_method_is_refused_for_many_windows_only(model):
    inputs = job(node("Test swaps_a_method", model=model), empty(6), steps=2)
    assert error(ours(inputs).samples, stock(inputs)) < 1e-4
    with pytest.raises(InputError, match=r"swaps_a_method changes the network's modules.*all windows"):
        ours(inputs, blocks=blocks("blend", 2, 0))


def test_guidance_that_calls_the_model_through_a_helper_equals_stock(parts, model):
    (guided := model.clone()).set_model_sampler_post_cfg_function(parts.guidance_through_a_helper)
    inputs = job(guided, empty(3))
    assert error(ours(inputs).samples, stock(inputs)) < 1e-4 < 1e-2 < error(stock(inputs), stock(inputs, model=model))


def test_a_sparse_override_is_told_by_what_it_does_and_before_its_first_step(parts, model, monkeypatch):
    from sparsp_core.engine.dispatch import Dispatcher

    monkeypatch.setattr(Dispatcher, "submit", lambda *_: pytest.fail("a step was begun"))
    with pytest.raises(InputError, match=r"neighbours makes attention sparse.*Keep one"):
        pooled(
            job(with_override(model, parts.neighbours), empty(7)),
            pool=pool(1, 2),
            attention=node("SparSPAttention", pattern="radial"),
        )


def test_a_model_is_tried_once_for_each_call_however_often_it_runs(parts, model, monkeypatch):
    from sparsp_core.engine.patch_sync import PatchSync

    trials, trial = [], PatchSync._validate
    monkeypatch.setattr(PatchSync, "_validate", lambda *given: trials.append(1) or trial(*given))
    with contextlib.ExitStack() as undo:
        inputs = job(node("SparSPModel", model=parts.patched(undo, model), pool=pool(1, 2)), empty(7))
        for seed in (1, 2):
            stock(inputs, seed=seed)
    assert len(trials) == inputs["steps"]


@pytest.mark.parametrize("latents", [3, 10], ids=["one block", "windows"])
def test_a_resumed_run_with_a_step_cache_equals_an_unbroken_one(model, journals, latents):
    inputs = job(node("EasyCache", model=model, **CACHE), empty(latents), steps=8)
    whole = ours(inputs, blocks=blocks())
    cancelled(inputs, "RunModelCall", 5 if latents == 3 else 11, blocks=blocks())
    resumed = ours(inputs, blocks=blocks())
    assert (
        error(resumed.samples, whole.samples)
        < 1e-6
        < 1e-3
        < error(whole.samples, ours(inputs, model=model, blocks=blocks()).samples)
    )
    assert resumed.report["window_passes"] < whole.report["window_passes"] - 1


@pytest.mark.parametrize("seed", range(24))
def test_any_patch_gives_stocks_result_or_is_refused_by_name(parts, model, seed):
    chance = random.Random(seed)
    chosen = {"place": parts.PLACES, "mixes": parts.MIXES, "attached": parts.ATTACHMENTS}
    chosen = {part: chance.choice(list(among)) for part, among in chosen.items()}
    chosen["state"] = chance.choice(["none"] * 8 + list(parts.STATES))
    layout = pool(*chance.choice([(1, 2), (1, 2), (2, 1)]))
    if seed % 2:
        assert error(*both_ways(parts, model, lambda inputs: pooled(inputs, pool=layout), **chosen)) < 1e-4, chosen
        return
    try:
        assert error(*both_ways(parts, model, lambda inputs: ours(inputs, pool=layout).samples, **chosen)) < 1e-4, (
            chosen
        )
    except InputError as refusal:
        assert chosen["state"] != "none" or chosen["place"] == "attachments", (chosen, refusal)
        assert str(refusal).startswith(("_", "patched")), refusal
