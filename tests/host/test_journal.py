"""What a run keeps on disk, and how it resumes from that."""

import shutil

import pytest

from scripts import random_models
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
    cancelled(inputs, "RunJob", done := passes * 3 // 4)
    resumed = ours(inputs, pool=pool(1, 2) if sampler == "heun" else pool(2))
    assert error(resumed.samples, whole.samples) < 1e-5
    assert resumed.report["resumed_blocks"] >= 2
    assert resumed.report["window_passes"] <= passes - done + 5 + passes // 10  # those in flight, and one round
    assert not list(journals.iterdir())


def test_one_block_resumes_between_its_steps(small):
    inputs = job(small, empty(3), steps=8, cfg=1.0, sampler_name="euler_ancestral")
    cancelled(inputs, "RunJob", 6)
    resumed = ours(inputs)
    assert resumed.report["window_passes"] == 3
    assert error(resumed.samples, stock(inputs)) < 1e-5


def test_any_damaged_file_costs_time_but_never_the_result(small, journals, tmp_path):
    inputs = job(small, empty(21, 4, 4), blocks=blocks("blend", 2, 1), cfg=1.0, steps=2, sampler_name="uni_pc")
    whole = ours(inputs)
    cancelled(inputs, "RunJob", 17)
    (folder,) = journals.iterdir()
    shutil.copytree(folder, tmp_path / "intact")
    newest = max(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns).name
    for index, name in enumerate(sorted(path.name for path in folder.iterdir())):
        shutil.copytree(tmp_path / "intact", folder, dirs_exist_ok=True)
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
    cancelled(inputs, "RunJob", 32)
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
