"""No job gets another's journal or weights, after a patch's value, a file or a weight has changed."""

import contextlib
import mmap
import shutil
import sys

import pytest
import torch

from testkit import in_process, random_models
from tests.host import dynamic_vram
from tests.host.faults import cancelled
from tests.host.kit import blocks, empty, error, job, load, load_wan, model_path, node, ours, pool, pooled, stock, text
from tests.host.test_carrying import CACHE, pack  # noqa: F401
from tests.host.test_patch_parts import parts  # noqa: F401


@pytest.fixture
def identity(monkeypatch):
    from sparsp_core.sampling import journals as on_disk

    def journal(_, name):
        raise LookupError(name)

    def of(model):
        with monkeypatch.context() as patch, pytest.raises(LookupError) as found:
            patch.setattr(on_disk, "Journal", journal)
            ours(job(model, empty(3)))
        return found.value.args[0]

    return of


@pytest.mark.parametrize("attached", ["guidance", "wrapper", "object patch", "hook"])
def test_a_value_counts_wherever_it_lies(parts, small, identity, attached):  # noqa: F811
    def of(place, gain):
        with contextlib.ExitStack() as undo:
            return identity(parts.patched(undo, small, place=place, attached=attached, gain=gain))

    for place in parts.PLACES:
        assert of(place, 2.0) == of(place, 2.0) != of(place, 3.0), place


def test_a_second_model_counts(small, identity):
    def guided_by(other):
        (model := small.clone()).set_model_sampler_post_cfg_function(lambda args: args["denoised"] * other.model_size())
        return identity(model)

    first, again, second = (load_wan("second", heads=1, layers=2, seed=seed) for seed in (5, 5, 6))
    assert guided_by(first) == guided_by(again) != guided_by(second)


def test_stock_perp_neg_resumes(small, host, identity):
    in_process.load(host.folder / "comfy_extras" / "nodes_perpneg.py")
    first, again, other = (identity(node("PerpNeg", model=small, empty_conditioning=text(seed))) for seed in (3, 3, 4))
    assert first == again != other


@pytest.mark.parametrize(
    ("kind", "values"), [("Test kernel", {}), ("Test guide", {}), ("EasyCache", CACHE), ("APG", {})]
)
def test_a_patch_that_hides_nothing_keeps_the_name_of_its_released_journal(small, identity, monkeypatch, kind, values):
    from sparsp_core.patches.identity import Identity

    today = identity(node(kind, model=small, **values))
    monkeypatch.setattr(Identity, "parts", lambda _: ())
    assert identity(node(kind, model=small, **values)) == today


def test_a_patch_that_cannot_be_read_has_a_journal_of_its_own_and_a_note(small, journals):
    gain = mmap.mmap(-1, 1)
    (model := small.clone()).set_model_sampler_post_cfg_function(lambda args: args["denoised"] * (1 + gain[0]))
    cancelled(inputs := job(model, empty(10)), "RunModelCall", 12, blocks=blocks())
    gain[0] = 1
    result = ours(inputs, blocks=blocks())
    assert result.report["resumed_blocks"] == 0
    assert "has a journal of its own" in result.report["notes"][0]


def test_a_cancelled_job_finds_its_journal_although_a_wrapper_has_counted_in_a_global(parts, small, journals):  # noqa: F811
    def sampled(interrupted):
        with contextlib.ExitStack() as undo:
            inputs = job(parts.patched(undo, small, attached="wrapper", state="global"), empty(14))
            if interrupted:
                cancelled(inputs, "RunModelCall", 14, blocks=blocks())
            return ours(inputs, blocks=blocks())

    whole, resumed = sampled(False), sampled(True)
    assert error(resumed.samples, whole.samples) < 1e-6
    assert resumed.report["window_passes"] < whole.report["window_passes"]


@pytest.mark.parametrize("change", ["all of it", "one value"])
def test_a_weight_that_is_changed_in_place_reaches_the_workers_and_the_journal(journals, vae, change):
    inputs = job(load_wan("edited", heads=2, layers=2), empty(3), steps=2)
    before = ours(inputs).samples
    with torch.inference_mode():
        weight = inputs["model"].get_model_object("diffusion_model.blocks.1.ffn.2.weight")
        (weight if change == "all of it" else weight[9, 9]).add_(0.1 if change == "all of it" else 30)
    got = ours(inputs, vae=vae).samples
    assert max(error(got, stock(inputs)), error(pooled(inputs, pool=pool(2)), got)) < 1e-4 < 1e-3 < error(got, before)


def test_a_vae_that_is_changed_in_place_reaches_the_workers():
    from tests.host.test_vae_decode import fresh, latents, miss

    vae = fresh("wan21")
    for _ in range(2):
        assert miss(vae, latents("wan21", 1, 6), 2) < 1e-4
        with torch.inference_mode():
            vae.first_stage_model.decoder.conv1.weight.mul_(-1)


def overwrite(path, weights):
    """In place, so that what has mapped the file sees it."""
    random_models.save(weights, other := path.with_suffix(".new"))
    with path.open("r+b") as file:
        file.write(other.read_bytes())


def test_a_lora_that_is_overwritten_leaves_no_journal_of_the_old_one_under_its_name(journals, vae):
    weights, path = random_models.wan(heads=1, layers=2), model_path("loras", "retrained")
    base = load("for_retrained", weights)
    random_models.save(random_models.lora(weights, 1), path)
    inputs = job(node("LoraLoaderModelOnly", model=base, lora_name=path.name), empty(3))
    old = ours(inputs).samples
    overwrite(path, random_models.lora(weights, 2))
    ours(inputs)
    inputs["model"] = node("LoraLoaderModelOnly", model=base, lora_name=path.name)
    assert error(ours(inputs, vae=vae).samples, stock(inputs)) < 1e-4 < 0.1 < error(old, stock(inputs))


@pytest.fixture
def mapped(monkeypatch):
    """A model as dynamic VRAM loads it, its file, and other weights for that which differ in one matrix."""
    weights, name = random_models.wan(heads=2, layers=4), "blocks.2.cross_attn.v.weight"
    dynamic_vram.switch_on(monkeypatch)
    yield load("mapped", weights), model_path("diffusion_models", "mapped"), weights | {name: -3 * weights[name]}
    sys.modules["comfy.model_management"].unload_all_models()


@pytest.mark.newer
def test_a_mapped_model_that_is_overwritten_does_not_resume_the_old_journal(journals, vae, mapped):
    model, path, other = mapped
    old = ours(inputs := job(model, empty(3))).samples
    overwrite(path, other)
    got = ours(inputs, vae=vae).samples
    assert error(got, dynamic_vram.resident(inputs)) < 1e-4 < 1e-2 < error(got, old)


@pytest.mark.newer
def test_the_workers_get_the_model_that_comfyui_has_and_not_the_file_in_its_place(mapped):
    model, path, other = mapped
    random_models.save(other, new := path.with_suffix(".new"))
    shutil.move(new, path)
    assert error(ours(inputs := job(model, empty(3))).samples, dynamic_vram.resident(inputs)) < 1e-4
