"""Windows, noise, the schedule and the planner."""

import dataclasses
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparsp_core.blocks.noise import coordinated_order
from sparsp_core.cli.main import main
from sparsp_core.cli.plan import describe, parse_cards
from sparsp_core.errors import InputError
from sparsp_core.planner import planner
from sparsp_core.planner.blocks import MODES, BlockSettings
from sparsp_core.planner.profiles import MODELS
from sparsp_core.planner.simulate import SimulatedPool, simulate
from sparsp_core.planner.windows import plan_windows
from sparsp_core.planner.work import RATES, Decoding, ExtraTokens
from testkit.comfyui import ROOT


@st.composite
def plans(draw):
    mode, block = draw(st.sampled_from(MODES[1:])), draw(st.integers(1, 6))
    settings = BlockSettings(
        context_mode=mode,
        block_latents=block,
        context_latents=draw(st.integers(0, block)),
        lookahead_latents=draw(st.integers(0, block)) if mode in ("paper", "matched") else 0,
        lead_in=draw(st.booleans()),
    )
    latents = draw(st.integers(1, 40))
    blocks = settings.resolve(latents=latents, trained=21, from_image=draw(st.booleans()), can_cache=True)
    return plan_windows(blocks, latents, draw(st.just(0) | st.integers(0, latents - 1)))


@given(plans())
def test_every_latent_is_in_one_block_and_is_predicted(plan):
    latents = [latent for block in plan.blocks for latent in block]
    assert latents == list(range(len(latents)))
    assert {latent for window in plan.windows for latent in window.kept} == set(
        latents[plan.blocks[plan.given].start :]
    )


@given(plans(), st.integers(0, 99))
def test_no_window_repeats_a_noise_latent(plan, seed):
    order = coordinated_order(plan, seed)
    assert len(order) == plan.blocks[-1].stop
    assert max(order) <= plan.settings.block_latents + plan.settings.context_latents
    for window in plan.windows:
        latents = window.latents[plan.settings.lead_in :]
        assert len({order[latent] for latent in latents}) == len(set(latents))


@given(plans(), st.integers(1, 6), st.integers(1, 8), st.randoms(use_true_random=True))
def test_the_schedule_runs_every_pass_once_and_never_deadlocks(plan, calls, stages, random):
    work = describe(MODELS["wan-1.3b"], (64, 64), 1, calls, 1, BlockSettings())
    decoding = random.choice([None, Decoding(memory=0)])
    work = dataclasses.replace(work, plan=plan, switch=calls // 2 or None, decoding=decoding)
    machine = SimulatedPool(stages=stages, model_call=lambda _: [(random.random(), 0)] * stages)
    passes = [span.of for span in simulate(work, machine).spans if span.stage == 0]
    assert sorted((of.window, of.call) for of in passes) == [
        (w, c) for w in range(len(plan.windows)) for c in range(calls)
    ]
    assert {(of.window + 1, of.call - 1) for of in passes if of.uses} == {
        (of.window, of.call) for of in passes if of.keeps
    }


@pytest.mark.parametrize(("mode", "passes"), [("blend", 12), ("matched", 8)])
def test_a_streamed_first_block_waits_for_few_passes_that_it_does_not_need(mode, passes):
    work = describe(MODELS["wan-1.3b"], (64, 64), 1025, 4, 1, BlockSettings(context_mode=mode))
    machine = SimulatedPool(stages=2, model_call=lambda _: [(1, 0)] * 2)
    unwatched, streamed = (simulate(dataclasses.replace(work, decoding=d), machine) for d in (None, Decoding(memory=0)))
    assert streamed.first_block <= passes + 1 < unwatched.first_block
    assert streamed.seconds <= unwatched.seconds + 1


@given(st.sampled_from(MODES), st.sampled_from([16, 21, 31]), st.booleans(), st.integers(1, 300))
def test_default_windows_stay_within_the_trained_length(mode, trained, from_image, latents):
    blocks = BlockSettings(context_mode=mode).resolve(
        latents=latents, trained=trained, from_image=from_image, can_cache=True
    )
    plan = plan_windows(blocks, latents)
    assert plan.whole == (latents <= trained)
    assert max(len(window.latents) + plan.lookahead(i) for i, window in enumerate(plan.windows)) <= trained


@pytest.mark.parametrize(
    ("mode", "from_image", "anchor"), [("auto", True, True), ("auto", False, False), ("chain", True, False)]
)
def test_the_automatic_anchor(mode, from_image, anchor):
    settings = BlockSettings(context_mode=mode)
    assert settings.resolve(latents=99, trained=21, from_image=from_image, can_cache=True).anchor == anchor


def choice(model, cards, frames=81, link=25):
    work = describe(MODELS[model], (832, 480), frames, 4, 1, BlockSettings())
    return planner.choose(work, parse_cards(cards, link), planner.Constraints(may_drop_cards=True))


def test_the_planner_takes_ranks_for_one_window_and_stages_for_a_long_video_on_slow_links():
    assert choice("wan-1.3b", "4x4090").layout.stages == 1
    assert choice("wan-1.3b", "4x4090", 1025, link=1.5).layout.stages == 4


@pytest.mark.parametrize(
    ("cards", "cfg", "stages", "lanes"),
    [("4x4090", 5, 0, 2), ("4x4090", 1, 0, 1), ("4x4090", 5, 1, 1), ("4090,3060", 5, 0, 1)],
)
def test_equal_cards_take_a_branch_of_guidance_each_unless_the_layout_is_forced(cards, cfg, stages, lanes):
    work = describe(MODELS["wan-1.3b"], (832, 480), 81, 4, cfg, BlockSettings())
    assert planner.choose(work, parse_cards(cards), planner.Constraints(stages=stages)).layout.lanes == lanes


@pytest.mark.parametrize(
    ("name", "slower", "share"), [("cuda:0", 1.1, 1), ("cuda:0", 1.25, 0.8), ("cpu", 1.25, 1), ("cpu", 2, 0.5)]
)
def test_a_gap_within_a_probes_noise_leaves_the_shares_equal(name, slower, share):
    work = describe(MODELS["wan-1.3b"], (832, 480), 81, 4, 1, BlockSettings())
    fast = dataclasses.replace(parse_cards("4090")[0], name=name)
    rates = {rate: getattr(fast, rate) / slower for rate in RATES}
    chosen = planner.choose(work, [fast, dataclasses.replace(fast, **rates)], planner.Constraints(stages=1))
    assert chosen.layout.speeds == (1, share)


def test_the_planner_splits_two_experts_so_that_both_fit_when_fetching_them_would_cost_time():
    work = describe(MODELS["wan-a14b"], (832, 480), 1025, 4, 1, BlockSettings())
    cards = parse_cards("2x4090", 25)
    fast, slow = (
        planner.choose(work, [dataclasses.replace(card, upload_bytes=upload) for card in cards], planner.Constraints())
        for upload in (25e9, 0.4e9)
    )
    assert (fast.layout.stages, slow.layout.stages) == (1, 2)
    assert all(14e9 < held < 23 << 30 for held in slow.memory.values())


@pytest.mark.parametrize(("upload", "slower"), [(25e9, False), (6e9, False), (0.4e9, True)])
def test_weights_that_do_not_fit_cost_time_only_when_the_link_is_slower_than_the_compute(upload, slower):
    work = describe(MODELS["wan-a14b"], (832, 480), 81, 4, 1, BlockSettings())
    (card,) = parse_cards("4090")
    roomy, small = (
        planner.choose(work, [dataclasses.replace(card, memory=size << 30, upload_bytes=upload)], planner.Constraints())
        for size in (80, 11)
    )
    assert (small.seconds > roomy.seconds) == slower


def test_a_barred_card_is_left_out():
    work = describe(MODELS["wan-1.3b"], (832, 480), 81, 4, 1, BlockSettings())
    cards = parse_cards("3x4090")
    assert planner.choose(
        work, cards, planner.Constraints(may_drop_cards=True, barred={1: "No bf16."})
    ).layout.members == [
        0,
        2,
    ]


@pytest.mark.parametrize("text", ["2x4090,3060", " 2 X RTX 4090 ; rtx3060", "4090 4090 3060", "2*4090+3060"])
def test_cards_are_read_however_they_are_typed(text):
    assert [card.name for card in parse_cards(text)] == ["4090", "4090", "3060"]


def test_an_unknown_card_is_named():
    with pytest.raises(InputError, match="'2x9999'"):
        parse_cards("2x9999")


def test_the_plan_command_prints_the_layout_and_draws_the_schedule(capsys):
    assert (
        main(
            [
                "plan",
                "--model",
                "Wan 14B",
                "--cards",
                "4x4090",
                "--frames",
                "289",
                "--stages",
                "2",
                "--attention",
                "radial",
            ]
        )
        == 0
    )
    printed = capsys.readouterr().out
    assert all(
        part in printed for part in ("2 stage(s) x 2 rank(s)", "layers 20 to 39", "GB between ranks", "\nstage 1 .")
    )


def test_a_pool_on_one_machine_needs_no_cryptography():
    code = "import sys; sys.modules['cryptography'] = None; import sparsp_core.worker.loop, sparsp_core.weights.store"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).returncode == 0


def test_planning_and_the_command_line_need_no_torch():
    code = (
        "import sys; sys.modules['torch'] = None; import sparsp_core.cli.follow, sparsp_core.cli.main as m; "
        "sys.exit(m.main(['plan']))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).returncode == 0


@pytest.mark.parametrize("frames", [81, 40_001])
def test_extra_tokens_cost_what_as_many_of_the_picture_do_and_shared_ones_cost_each_rank(frames):
    work = describe(MODELS["wan-1.3b"], (832, 480), frames, 4, 1, BlockSettings(lead_in=False))
    larger, more = dataclasses.replace(work, area=2 * work.area), work.most_tokens[0]
    divided, shared = (
        dataclasses.replace(work, extra=(extra,) * len(work.plan.windows))
        for extra in (ExtraTokens(divided=more), ExtraTokens(shared=more))
    )

    def cost(of, cards):
        cards = parse_cards(cards)
        found = planner.choose(of, cards, planner.Constraints(stages=1))
        return found.seconds, found.memory[0]

    assert cost(divided, "2x4090") == cost(larger, "2x4090")
    assert cost(shared, "4090") == pytest.approx(cost(larger, "4090"))
    assert all(a > 1.1 * b for a, b in zip(cost(shared, "4x4090"), cost(divided, "4x4090"), strict=True))
