"""What the panel says and plays, as a new user meets it. The tests share a page, and hold their runs at a gate."""

import datetime
import itertools
import re

import pytest
from playwright.sync_api import expect

from scripts import demo
from tests.browser.editor import shipped
from tests.server.kit import eventually, frames_in, path_of

expect.set_options(timeout=150_000)
_seeds = itertools.count(1000)  # so that no run is cached or resumed
UNTOUCHED = "Press Run."


def toy(editor, seconds=1, steps=1, **more):
    tab = editor.open_template("toy_demo")
    editor.set("Size and length", seconds=seconds)
    editor.set("Sampler", **{"seed": next(_seeds), "steps": steps, **more})
    return tab


def hold_below(editor, sigma):
    (editor.server.base / "gate").write_text(str(sigma))


def queue_until_held(editor):
    (held := editor.server.base / "held").unlink(missing_ok=True)
    editor.queue()
    assert eventually(held.exists, 150)


def release(editor):
    (editor.server.base / "gate").unlink()


def gated_toy(editor, **settings):
    """It is held after the first of its four steps, whose sigmas are 1, 0.96, 0.89 and 0.73."""
    tab = toy(editor, steps=4, **settings)
    editor.edit(
        """const gate = add("TestGate");
        titled("Load Diffusion Model").connect(0, gate, 0);
        gate.connect(0, titled("Sampler"), 0);"""
    )
    hold_below(editor, 0.99)
    return tab


def part(editor, name):
    return editor.page.locator(f".sparsp .{name}")


def status(editor):
    (run,) = editor.runs()
    return run["status"]


def prompts(server):
    return server.request("/history")


def assert_untouched(editor):
    assert editor.runs() == []
    expect(part(editor, "text")).to_contain_text(UNTOUCHED)
    assert editor.page.evaluate("document.querySelector('.sparsp video').src") == ""


def test_eight_workers_leave_the_video_its_room(editor, server):
    toy(editor, seconds=2)
    editor.set("Pool", devices=",".join(["cpu"] * 8), idle_minutes=0)
    editor.queue()
    expect(part(editor, "text")).to_contain_text("Done", timeout=600_000)
    editor.screenshot("eight workers")
    panel, video = (editor.page.locator(name).bounding_box() for name in (".sparsp", ".sparsp video"))
    rows = editor.page.evaluate(  # in one go, since each status replaces them
        "[...document.querySelectorAll('.sparsp .workers > div')].map(row => row.getBoundingClientRect().toJSON())"
    )
    assert len(rows) == 8
    assert all(panel["y"] < row["bottom"] <= panel["y"] + panel["height"] + 1 for row in rows)
    assert video["height"] > panel["height"] / 2


def test_after_the_demo_the_template_is_untouched_and_its_first_run_is_real(editor, host, server):
    assert not demo.make_video(host, server, "--set", "Size and length.seconds=1", "--set", "Sampler.steps=1")
    editor.open_template("toy_demo")
    editor.set("Size and length", seconds=1)
    editor.set("Sampler", steps=1)
    assert_untouched(editor)
    editor.queue()
    editor.wait_for_text("Done in")
    editor.queue()
    editor.wait_for_text("Nothing has changed")
    editor.wait_for_video("video.currentTime > 0 && video.videoWidth === 64")


def test_a_draft_plays_and_is_kept_by_stop_and_each_copy_of_a_template_has_its_own_run(editor, server):
    first = gated_toy(editor, seconds=8)
    editor.edit(
        """titled("Sampler").connect(0, add("SaveLatent"), 0);
        titled("Sampler").connect(1, add("SaveVideo"), 0);"""
    )
    queue_until_held(editor)
    editor.wait_for_video("video.currentTime > 0")
    expect(part(editor, "badge")).to_be_visible()
    assert not editor.runs()[0]["blocks"]
    editor.screenshot("draft")
    editor.button("Stop and keep").click()
    editor.wait_for_text("Stopping")
    release(editor)
    editor.wait_for_text("Of 8.1 s, 0.0 s are final and 8.1 s are a draft")
    stopped = status(editor)
    assert frames_in(path_of(server, stopped["with_drafts"][0])) == 129
    assert eventually(lambda: stopped["prompt_id"] in prompts(server))
    past = prompts(server)[stopped["prompt_id"]]
    assert (past["status"]["status_str"], list(past["outputs"])) == ("success", ["6"])  # the later nodes got nothing
    editor.screenshot("stopped")

    assert not editor.errors, "\n".join(editor.errors)
    toy(editor)
    assert_untouched(editor)
    editor.queue()
    editor.wait_for_text("Done")
    editor.switch_to(first)
    editor.wait_for_text("Stopped")
    editor.wait_for_video("video.currentTime > 0 && Math.abs(video.duration - 129 / 16) < 0.01")
    expect(part(editor, "badge")).to_be_visible()

    before = len(prompts(server))
    editor.button("Resume").dblclick()
    editor.wait_for_text("Done")
    assert eventually(lambda: not any(server.request("/queue").values()))
    assert len(prompts(server)) == before + 1
    resumed = status(editor)
    assert resumed["report"]["window_passes"] < 8
    expect(part(editor, "numbers")).to_have_text(
        re.compile(r"^(?!0\.0)[0-9.]+ frames/s, [0-9.]+. one card \(estimate\)$")
    )
    editor.page.locator(".sparsp .blocks div").first.click()
    editor.wait_for_video("video.currentTime > 0 && video.videoWidth === 64")  # a draft has 48
    expect(part(editor, "badge")).to_be_hidden()
    assert not editor.errors, "\n".join(editor.errors)


def test_copies_of_a_template_that_came_with_an_id_are_told_apart(editor):
    ids = set()
    for _ in range(2):
        editor.open(shipped("toy_demo") | {"id": "0b5f7a3c-58d1-5c0e-9d0a-1f2e3d4c5b6a"})
        ids.add(editor.page.evaluate("app.graph.id"))
    assert len(ids) == 2


def test_a_second_tab_follows_the_run_and_can_stop_it(editor, open_editor):
    gated_toy(editor, seconds=8)
    queue_until_held(editor)
    second = open_editor()
    second.open_template("toy_demo")
    assert_untouched(second)
    second.open(editor.page.evaluate("app.graph.serialize()"))
    second.wait_for_video("video.currentTime > 0")
    hold_below(editor, 0.8)
    expect(part(second, "blocks div").first).to_have_text(re.compile("[23]/4"))
    late = '{"prompt_id": "one that has ended", "node": "6"}'
    second.page.route("**/sparsp/stop", lambda route: route.continue_(post_data=late), times=1)
    second.button("Stop and keep").click()
    expect(part(second, "text")).to_have_text("That node is not sampling or decoding.")
    second.button("Stop and keep").click()
    second.wait_for_text("Stopping")
    release(editor)
    for tab in (second, editor):
        tab.wait_for_text("Stopped")
    second.button("Resume").click()
    editor.wait_for_text("Done")
    expect(editor.button("Resume")).to_be_hidden()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [({"devices": "7,8"}, "devices names cuda:7"), ({"stages": 4}, "stages is 4, which does not divide")],
)
def test_a_refused_run_shows_why_and_blames_the_node_to_change(editor, server, mistake, message):
    toy(editor)
    editor.queue()
    editor.wait_for_video("video.videoWidth === 64")
    editor.set("Pool", **mistake)
    editor.queue()
    editor.page.locator(".p-toast").get_by_text(message).wait_for(state="attached")
    editor.wait_for_text(f'In the node "Pool": {message}')
    assert editor.page.evaluate("document.querySelector('.sparsp video').src") == ""
    expect(editor.button("Resume")).to_be_hidden()
    error = dict(prompts(server)[status(editor)["prompt_id"]]["status"]["messages"])["execution_error"]
    assert error["node_type"] == "SparSPPool"
    editor.screenshot("refused")
    editor.dismiss()


def test_without_a_vae_a_draft_plays_and_then_a_vae_only_decodes_which_can_be_stopped(editor, server):
    toy(editor, seconds=90)
    editor.edit("""titled("Sampler").disconnectInput(titled("Sampler").findInputSlot("vae"));""")
    editor.queue()
    editor.wait_for_text("No vae is connected")
    editor.wait_for_video("video.currentTime > 0 && video.duration > 90")
    expect(part(editor, "badge")).to_be_visible()
    editor.screenshot("no vae")
    editor.edit("""titled("Load VAE").connect(0, titled("Sampler"), "vae");""")
    editor.queue()
    part(editor, "blocks .finished").first.wait_for()
    numbers, sampled = editor.page.evaluate(
        "[document.querySelector('.sparsp .numbers').textContent, document.querySelectorAll('.sparsp .sampled').length]"
    )
    editor.button("Stop and keep").click()
    assert sampled > 10
    assert re.fullmatch(r"(?!0:0[01])\d+:\d\d left", numbers)  # and no rate, since nothing is sampled
    editor.wait_for_text("Stopped")
    report = (stopped := status(editor))["report"]
    assert (report["window_passes"], report["complete"]) == (0, False)
    assert 0 < frames_in(path_of(server, stopped["videos"][0])) == report["final_frames"] < 1441
    assert frames_in(path_of(server, stopped["with_drafts"][0])) == 1441
    expect(part(editor, "text")).to_contain_text(f"{report['final_frames'] / 16:.1f} s are final")
    editor.screenshot("stopped while decoding")


def test_the_doctor_shows_its_progress_then_its_verdict_first_and_keeps_it(editor):
    tab = toy(editor)
    editor.edit(
        """app.graph.remove(titled("Sampler"));
        const doctor = add("SparSPDoctor");
        doctor.pos = [650, 80];
        titled("Pool").connect(0, doctor, 0);
        window.said = [];
        window.record = ({ detail }) => said.push(detail.text);
        for (const event of ["sparsp.status", "progress_text"]) app.api.addEventListener(event, record);"""
    )
    verdict, lines = (editor.page.locator(f".sparsp-report {name}") for name in (".verdict", "textarea"))
    expect(verdict).to_have_text(UNTOUCHED)
    editor.queue()
    expect(verdict).to_contain_text("Checking")
    other = toy(editor)
    assert eventually(lambda: not any(editor.server.request("/queue").values()), 300)
    for _ in range(2):
        editor.switch_to(other)
        editor.switch_to(tab)
        expect(verdict).to_contain_text("All checks passed")
        expect(lines).to_have_value(re.compile(r"^All checks passed.*\nMachine\n[^$]*33 frames"))
    assert not [text for text in editor.page.evaluate("said") if "Done" in text]
    editor.screenshot("doctor")


def test_a_prefix_takes_dates_and_widgets_and_each_video_of_a_batch_plays(editor, server):
    tab = toy(editor, filename_prefix="%date:yyyy-MM-dd%/%Prompt.colour%_%SparSPSampler.steps%_%width%")
    editor.set("Size and length", batch_size=2)
    days = {datetime.date.today().isoformat()}
    editor.queue()
    editor.wait_for_text("Done")
    videos = status(editor)["videos"]
    assert [video["filename"] for video in videos] == ["red_1_64_00001_.mp4", "red_1_64_00002_.mp4"]
    assert videos[0]["subfolder"] in days | {datetime.date.today().isoformat()}
    editor.page.locator(".sparsp select").select_option(label="Video 2 of 2")
    editor.wait_for_video("video.currentTime > 0 && video.src.includes('red_1_64_00002_')")
    editor.page.locator(".sparsp").get_by_label("loop").uncheck()
    saved = editor.page.evaluate("app.graph.serialize()")
    toy(editor)
    expect(editor.page.locator(".sparsp").get_by_label("loop")).to_be_checked()
    for reopen in (lambda: editor.switch_to(tab), lambda: editor.open(saved)):
        reopen()
        expect(editor.page.locator(".sparsp").get_by_label("loop")).not_to_be_checked()
        editor.wait_for_video("video.ended")


def test_a_timeline_entry_at_zero_or_past_the_end_is_explained(editor):
    toy(editor, seconds=2)
    editor.edit(
        """const entry = add("SparSPPromptTimeline");
        entry.title = "Later";
        titled("Prompt").connect(0, entry, "previous");
        titled("Prompt").connect(1, entry, "conditioning");
        entry.connect(0, titled("Size and length"), "positive");"""
    )
    editor.queue()
    editor.wait_for_text("Raise start_seconds above 0")
    editor.dismiss()
    editor.set("Later", start_seconds=5)
    editor.queue()
    editor.wait_for_text("Done")
    expect(part(editor, "notes")).to_contain_text("entry at 5 s is never used, because the video ends at 2.0 s")


def open_jobs(editor):
    editor.page.get_by_role("button", name="Unfinished").click()
    return editor.page.locator(".sparsp-jobs .job")


def test_after_a_restart_and_a_reload_the_panel_resumes_a_job_whose_seed_has_moved_on(editor, server):
    gated_toy(editor, seconds=8, control_after_generate="randomize")
    hold_below(editor, 0.8)
    queue_until_held(editor)
    editor.wait_for_video("video.currentTime > 0")
    server.process.kill()
    editor.wait_for_text("connection to ComfyUI is lost")
    expect(editor.button("Stop and keep")).to_be_hidden()
    release(editor)
    server.restart()
    editor.wait_for_text("ComfyUI was restarted")
    editor.page.reload()
    editor.wait_until_ready()
    editor.fit_view()
    editor.wait_for_text("Resume goes on from there")
    editor.screenshot("restarted")
    editor.button("Resume").click()
    editor.wait_for_text("Done")
    assert status(editor)["report"]["window_passes"] <= 4
    editor.wait_for_video("video.currentTime > 0 && video.videoWidth === 64")
    editor.errors.clear()  # the page logs each try to connect


def test_the_sidebar_resumes_a_job_in_its_own_workflow_and_discards_another(editor, server):
    for job in server.request("/sparsp/jobs"):
        server.request("/sparsp/jobs/discard", job)
    for name in "kept", "&lt;dropped":
        gated_toy(editor, filename_prefix=name)
        hold_below(editor, 0.8)
        queue_until_held(editor)
        server.request("/interrupt", {})
        editor.wait_for_text("Cancelled")
    release(editor)
    rows = open_jobs(editor)
    expect(rows).to_have_text([re.compile("^&lt;dropped0 of 1 blocks, seed"), re.compile("^kept")])
    editor.screenshot("jobs")
    rows.first.get_by_role("button", name="Discard").click()
    editor.page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(rows).to_have_count(1)
    rows.get_by_role("button", name="Resume").click()
    editor.wait_for_text("Done")
    assert status(editor)["videos"][0]["filename"].startswith("kept")
    assert status(editor)["report"]["window_passes"] == 1
    expect(rows).to_have_count(0)
    open_jobs(editor)  # which closes the tab
