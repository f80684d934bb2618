"""What a run keeps on disk, and how it resumes from that."""

import shutil
from contextlib import closing

import pytest
import torch

from sparsp_core.blocks.sampler import Returned
from sparsp_core.blocks.streams import Streams
from testkit import random_models
from tests.host.faults import cancelled
from tests.host.kit import blocks, empty, error, job, load, node, ours, pool, randn, stock, text, with_lora

pytestmark = pytest.mark.usefixtures("journals")


@pytest.mark.parametrize("sampler", ["uni_pc", "dpmpp_2m_sde", "heun"])
@pytest.mark.parametrize(
    ("mode", "anchor"), [("blend", "off"), ("blend", "on"), ("paper", "off"), ("matched", "on"), ("chain", "off")]
)
def test_a_cancelled_job_resumes_to_the_same_latents(small, journals, mode, anchor, sampler):
    settings = blocks(mode, 2, 1, anchor=anchor, lookahead_latents=-1 if mode in ("blend", "chain") else 1)
    inputs = job(small, empty(21, 4, 4), blocks=settings, sampler_name=sampler, cfg=1.0, denoise=0.9)
    whole = ours(inputs)
    passes = whole.report["window_passes"]
    cancelled(inputs, "RunModelCall", done := passes * 3 // 4)
    resumed = ours(inputs, pool=pool(1, 2) if sampler == "heun" else pool(2))
    assert error(resumed.samples, whole.samples) < 1e-5
    assert resumed.report["resumed_blocks"] >= 2
    assert resumed.report["window_passes"] <= passes - done + 5 + passes // 10  # those in flight, and one round
    assert {path.stem.partition("-")[0] for path in journals.glob("*/*")} == {"block", "choices", "job", "undecoded"}


def test_a_job_that_had_no_vae_is_only_decoded_when_it_gets_one(small, vae, journals):
    inputs = job(small, empty(9, 4, 4), blocks=blocks("blend", 2, 1), steps=2)
    first, again, decoded = ours(inputs), ours(inputs), ours(inputs, vae=vae)
    assert [result.report["window_passes"] for result in (first, again, decoded)] == [8, 8, 0]
    assert not list(journals.iterdir())
    assert torch.equal(decoded.samples, first.samples)
    assert torch.equal(*(result.video.get_components().images for result in (decoded, ours(inputs, vae=vae))))


def test_no_undecoded_or_unfinished_job_is_removed(small, vae, journals):
    inputs = job(small, empty(2, 4, 4), steps=6, cfg=1.0)
    cancelled(inputs, "RunModelCall", 5)
    for seed in range(10, 16):
        ours(inputs, seed=seed, steps=1)
    assert len(list(journals.iterdir())) == 7
    assert ours(inputs, seed=10, steps=1, vae=vae).report["window_passes"] == 0
    assert ours(inputs).report["window_passes"] == 2


def test_a_job_with_patches_around_its_calls_resumes(small):
    model = node("SkipLayerGuidanceDiT", model=small, double_layers="0", start_percent=0.0, end_percent=1.0)
    inputs = job(node("EasyCache", model=model, reuse_threshold=0.0), empty(13, 4, 4), blocks=blocks("blend", 2, 1))
    whole = ours(inputs)
    cancelled(inputs, "RunModelCall", 2 * whole.report["window_passes"])  # of three for each pass
    resumed = ours(inputs)
    assert error(resumed.samples, whole.samples) < 1e-5
    assert resumed.report["window_passes"] < 0.6 * whole.report["window_passes"]


@pytest.mark.parametrize(("sampler", "bound"), [("euler", 7), ("dpmpp_2m_sde", 8), ("uni_pc", 13)])
def test_the_journal_of_many_steps_stays_near_the_size_of_its_latents(small, journals, sampler, bound):
    inputs = job(small, empty(28, 4, 4), blocks=blocks("blend", 8, 4), sampler_name=sampler, steps=16)
    inputs |= {"low_noise_model": small, "switch_step": 3} if sampler == "euler" else {}
    whole = ours(inputs)
    cancelled(inputs, "RunModelCall", 72)  # the log of these passes would be 31 times the latents
    assert sum(file.stat().st_size for file in journals.glob("*/*")) < bound * whole.samples.nbytes
    resumed = ours(inputs)
    assert torch.equal(resumed.samples, whole.samples)
    assert resumed.report["window_passes"] <= 48 - 36 + 4  # and those that were in flight


def test_every_sampler_goes_on_from_a_snapshot_as_it_would_have(small):
    import comfy.samplers

    from sparsp_core.sampling import samplers
    from sparsp_core.sampling.latents import StreamPacking
    from sparsp_core.sampling.request import SamplerSettings, make_request

    def go_on(sampler, event, calls):
        while calls and not isinstance(event, Returned):
            event, calls = sampler.send(torch.stack([event.x.sin(), event.x.cos()])), calls - 1
        return event

    def fresh(name):
        model = node("APG", model=small, momentum=0.5, norm_threshold=1.0)  # it has a state of its own
        inputs = {"model": model, "positive": text(1), "negative": text(2), "latent_image": empty(2, 4, 4), "cfg": 3.0}
        noise, state = randn(1, 16, 2, 4, 4), torch.Generator().manual_seed(1).get_state()
        block = samplers.BlockInputs(
            noise=noise,
            latents=0 * noise,
            mask=None,
            packing=StreamPacking(Streams(), range(2), [noise.shape]),
            seed=1,
            random_state=state,
            device=noise.device,
            stepped=lambda *_: None,
        )
        return samplers.block_sampler(
            make_request(SamplerSettings.stock(1, 8, name, "simple", 0.9), None, **inputs), block
        )

    for name in comfy.samplers.KSampler.SAMPLERS:
        with torch.inference_mode(), closing(fresh(name)) as first, closing(fresh(name)) as second:
            query = go_on(first, first.send(), 4)
            *_, again = second.catch_up(4, first.tracker.snapshot())
            assert not first.tracker.blind, name
            assert torch.equal(go_on(second, again, -1).value, go_on(first, query, -1).value), name


def test_a_journal_that_cannot_be_written_does_not_end_the_run(small, journals):
    journals.parent.mkdir(parents=True, exist_ok=True)
    journals.write_text("a file in the folder's place, which stops even an administrator")
    try:
        assert error(ours(inputs := job(small, empty(3))).samples, stock(inputs)) < 1e-5
    finally:
        journals.unlink()


def test_one_block_resumes_between_its_steps(small):
    inputs = job(small, empty(3), steps=8, cfg=1.0, sampler_name="euler_ancestral")
    cancelled(inputs, "RunModelCall", 6)
    resumed = ours(inputs)
    assert resumed.report["window_passes"] == 3
    assert error(resumed.samples, stock(inputs)) < 1e-5


def test_any_damaged_file_costs_time_but_never_the_result(small, journals, tmp_path):
    inputs = job(small, empty(21, 4, 4), blocks=blocks("blend", 2, 1), cfg=1.0, steps=2, sampler_name="uni_pc")
    whole = ours(inputs)
    cancelled(inputs, "RunModelCall", 17)
    (folder,) = journals.iterdir()
    shutil.copytree(folder, tmp_path / "intact")
    newest = max(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns).name
    for index, name in enumerate(sorted(path.name for path in folder.iterdir())):
        shutil.rmtree(folder)  # a finished job with no vae leaves its blocks, marked to be decoded only
        shutil.copytree(tmp_path / "intact", folder)
        data = (folder / name).read_bytes()
        (folder / name).write_bytes(data[: len(data) // 2] if index % 2 else data[:-4] + bytes(4))
        resumed = ours(inputs)
        assert error(resumed.samples, whole.samples) < 1e-5, name
        assert name != newest or resumed.report["resumed_blocks"] >= 3


def test_only_the_same_job_picks_up_a_journal(journals):
    weights = random_models.wan(heads=1, layers=2)
    model = with_lora(load("same", weights), weights, 1)
    inputs = job(
        node("RescaleCFG", model=model, multiplier=0.5), empty(19, 4, 4), blocks=blocks("blend", 2, 1), steps=2
    )
    cancelled(inputs, "RunModelCall", 32)
    nudged = {**weights, "blocks.1.ffn.2.bias": weights["blocks.1.ffn.2.bias"] + 1e-3}
    others = [with_lora(load("nudged", nudged), weights, 1), with_lora(model.parent, weights, 1, 0.9)]
    changes = [
        *({"model": node("RescaleCFG", model=other, multiplier=0.5)} for other in others),
        {"model": node("RescaleCFG", model=model, multiplier=0.6)},
        {"model": node("ModelSamplingSD3", model=inputs["model"], shift=2.0)},
        {"seed": 4},
        {"cfg": 2.0},
        {"sampler_name": "dpmpp_2m"},
        {"scheduler": "beta"},
        {"positive": text(9)},
        {"negative": text(2, strength=0.5)},
        {"latent_image": {"samples": randn(1, 16, 19, 4, 4)}},
        {"blocks": blocks("blend", 2, 1, lead_in=False)},
        {"attention": node("SparSPAttention")},
        {"low_noise_model": model},
    ]
    for change in changes:
        assert ours(inputs, **change).report["resumed_blocks"] == 0, change
    reloaded = node("RescaleCFG", model=with_lora(load("again", weights), weights, 1), multiplier=0.5)
    assert ours(inputs, model=reloaded, crf=30).report["resumed_blocks"] > 0
