"""A setting that is changed or ignored is named, and one that is followed is not."""

import pytest

from sparsp_core.errors import InputError
from tests.host.kit import blocks, empty, error, job, node, ours, pool, pooled, stock, text
from tests.host.with_sound import case


def job_of(inputs, settings=None, vae=None, crf=19, **more):
    from sparsp_core.sampling.job import VideoJob
    from sparsp_core.sampling.request import SamplerSettings, make_request
    from sparsp_core.ui.output import OutputSettings

    sampling = SamplerSettings.stock(3, inputs["steps"], "euler", "simple", 1)
    given = {name: inputs[name] for name in ("model", "positive", "negative", "latent_image", "cfg")}
    return VideoJob(
        make_request(sampling, OutputSettings(crf=crf), **given | more, vae=vae, pool=pool(), blocks=settings)
    )


def note_of(*args, **more):
    (note,) = job_of(*args, **more).notes
    return note


@pytest.mark.parametrize("latents", [1, 21, 22, 60])
@pytest.mark.parametrize("continued", [False, True])
def test_the_defaults_have_no_note(small, vae, latents, continued):
    more = {"continue_from": empty(latents)} if continued else {}
    assert job_of(job(small, empty(latents + continued)), vae=vae, **more).notes == []


def test_windows_beyond_the_trained_length_are_named(small):
    inputs = job(small, empty(60))
    assert "up to 31 latents" in (note := note_of(inputs, blocks("auto", -1, 15)))
    assert "trained on 21" in note
    assert "up to 22 latents" in note_of(inputs, blocks("matched", 10, 8, lookahead_latents=4))
    assert "up to 60 latents" in note_of(inputs, blocks("auto", 60, 0))
    assert job_of(inputs, blocks("matched", 10, 8, lookahead_latents=3)).notes == []


@pytest.mark.parametrize(
    ("latents", "steps", "experts", "cause"),
    [(9, 3, 1, "one window"), (30, 1, 1, "called twice"), (30, 2, 2, "called twice"), (30, 3, 2, None)],
)
def test_a_lookahead_is_reported_as_used_just_when_it_is(small, latents, steps, experts, cause):
    more = {"low_noise_model": small} if experts == 2 else {}
    task = job_of(job(small, empty(latents), steps=steps), blocks("auto", -1, -1, lookahead_latents=2), **more)
    assert task.settings()["lookahead_latents"] == (0 if cause else 2)
    assert [cause in note for note in task.notes] == [True] * bool(cause)


def test_other_settings_without_effect_are_named(small, vae):
    inputs = job(small, empty(5))
    assert note_of(inputs, blocks("chain", anchor="on")).endswith("no effect: context_mode, context_latents, anchor.")
    assert "switch_step is 2, but has no effect" in note_of(inputs, switch_step=2)
    assert "low_noise_cfg is 2, but has no effect" in note_of(inputs, low_noise_cfg=2.0)
    assert "low_noise_cfg is -0.5, which is taken for -1" in note_of(inputs, low_noise_model=small, low_noise_cfg=-0.5)
    assert "crf is 0, but 1 is used" in ours(inputs, vae=vae, crf=0, steps=1).report["notes"][0]


@pytest.mark.newer
def test_sizes_and_a_lead_in_that_a_model_with_sound_needs_are_named():
    assert "block_latents is 5, but 10 is used" in note_of(case("minimax", 37), blocks("auto", 5, -1))
    assert "context_latents is 6, but 7 is used" in note_of(case("minimax", 37), blocks("auto", 10, 6))
    assert job_of(case("minimax", 37), blocks("auto", 10, 7)).notes == job_of(case("minimax", 202)).notes == []
    given = {"continue_from": case("ltx2", 6)["latent_image"]}
    assert "lead_in is off, but is used" in note_of(case("ltx2", 14), blocks(lead_in=False), **given)
    assert job_of(case("ltx2", 14), blocks(), **given).notes == []


@pytest.mark.parametrize("name", ["block_latents", "context_latents", "lookahead_latents"])
def test_a_size_below_minus_one_is_refused(name):
    with pytest.raises(InputError, match=f"{name} is -5"):
        node("SparSPBlocks", **{name: -5})


def timeline_of(first, second):
    return node("SparSPPromptTimeline", previous=first, conditioning=second, start_seconds=0.5, fade_seconds=0.0)


def test_a_stock_sampler_refuses_a_timeline_of_several_prompts(small):
    inputs = job(small, empty(5), steps=1)
    for side in ("positive", "negative"):
        with pytest.raises(InputError, match=r"Prompt Timeline.*Use SparSP Sampler"):
            stock(inputs | {side: timeline_of(text(1), text(5))})
    with pytest.raises(InputError, match="Prompt Timeline"):
        pooled(inputs | {"positive": timeline_of(text(1), text(5))}, pool=pool(2))
    alone = node("SparSPPromptTimeline", conditioning=text(1), start_seconds=0.0, fade_seconds=1.0)
    assert error(stock(inputs, positive=alone), stock(inputs)) == 0


def test_a_job_with_a_timeline_keeps_its_released_identity(small):
    inputs, released = job(small, empty(5)), text(1) + text(5, sparsp_timeline=(0.5, 0.0))
    from sparsp_core.sampling.journals import identity

    now, then = (
        identity(job_of(inputs, positive=prompt), [{}]) for prompt in (timeline_of(text(1), text(5)), released)
    )
    assert now == then != identity(job_of(inputs), [{}])
