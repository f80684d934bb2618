"""The node's panel in real Chromium. Screenshots are left in pytest's temporary folder."""

import random

import numpy as np
import pytest

from sparsp_core.video import mp4
from testkit.graph import inputs_of
from tests.browser.editor import shipped
from tests.server.kit import replica
from tests.server.test_workflows import NAMES


def demo(open_editor, pause, seconds=30, **settings):
    editor = open_editor(**settings)
    editor.open(shipped("toy_demo"))
    editor.set("Sampler", seed=random.SystemRandom().randrange(10**9), steps=4)  # so that no run is cached or resumed
    editor.set("Size and length", seconds=seconds)
    editor.slow_down(pause)
    return editor


@pytest.mark.parametrize(("vue", "palette", "strict"), [(False, "dark", False), (True, "light", True)])
def test_frames_play_before_the_job_ends_and_stop_and_resume_work(open_editor, server, vue, palette, strict):
    editor = demo(open_editor, pause=0.2, seconds=40, vue=vue, palette=palette, strict=strict)
    page, gate = editor.page, server.base / "gate"
    gate.write_text("2")
    editor.press_run()
    page.locator(".sparsp .blocks .active[style*='data:image/jpeg']").first.wait_for()
    editor.wait_for_video("video.currentTime > 0.5 && video.videoWidth === 64")
    if strict:
        editor.wait_for_video("video.src.includes('=0_00001.mp4') && video.currentTime > 0")
    assert server.request("/queue")["queue_running"]
    assert page.locator(".sparsp .workers > div").count() == 2
    assert "left" in page.locator(".sparsp .numbers").inner_text()
    page.locator(".sparsp .blocks .finished").first.wait_for()
    editor.screenshot("running")
    with page.expect_response(lambda response: response.request.method == "POST" and "sparsp" in response.url):
        page.get_by_role("button", name="Stop and keep").click()
    gate.unlink()
    editor.wait_for_text("Stopped")
    page.wait_for_function("app.runningNodeId === null")
    editor.set("Sampler", seed=0)
    page.get_by_role("button", name="Resume").click()
    editor.wait_for_text("Done")
    assert server.request("/sparsp/runs")[-1]["status"]["report"]["resumed_blocks"] > 0
    editor.wait_for_video("Math.abs(video.duration - 641 / 16) < 0.01")
    page.wait_for_timeout(1000)
    editor.screenshot("done")
    assert page.locator("video").count() == 1
    assert not editor.errors, "\n".join(editor.errors)


def test_a_reload_in_mid_run_picks_the_video_up(open_editor, server):
    editor = demo(open_editor, pause=1.5, seconds=60)
    editor.press_run()
    editor.wait_for_video("video.currentTime > 0")
    editor.page.reload()
    editor.wait_until_ready()
    editor.wait_for_video("video.currentTime > 0.2")
    final = editor.page.locator(".sparsp .blocks .finished")
    final.nth(final.count()).wait_for()
    assert server.request("/queue")["queue_running"]


def test_two_samplers_inside_a_subgraph_each_show_their_own_video(open_editor):
    editor = demo(open_editor, pause=0, seconds=6)
    editor.page.evaluate(
        """() => {
            const [first] = app.graph.findNodesByType("SparSPSampler");
            const second = LiteGraph.createNode("SparSPSampler");
            app.graph.add(second);
            second.pos = [first.pos[0] - 500, first.pos[1]];
            window.control = second.widgets.find((widget) => widget.name === "control_after_generate").value;
            first.inputs.forEach((input, slot) => {
                const link = app.graph.links.get(input.link);
                const there = second.findInputSlot(input.name);
                if (link) app.graph.getNodeById(link.origin_id).connect(link.origin_slot, second, there);
            });
            for (const [name, value] of [["fps", 8], ["steps", 2]]) {
                second.widgets.find((widget) => widget.name === name).value = value;
            }
            window.inner = app.graph.convertToSubgraph(new Set([first, second]));
        }"""
    )
    assert editor.page.evaluate("control") == "fixed"
    editor.press_run()
    editor.page.wait_for_timeout(1500)  # each change of view is animated, and would undo the next
    editor.page.evaluate("app.canvas.openSubgraph(inner.subgraph, inner.node)")
    for _ in range(3):
        editor.page.wait_for_timeout(1500)
        editor.fit_view()
    for index in (0, 1):
        editor.wait_for_text("Done", index)
        editor.wait_for_video("video.duration > 6", index)
    durations = editor.page.evaluate("[...document.querySelectorAll('.sparsp video')].map((video) => video.duration)")
    editor.screenshot("subgraph")
    assert sorted(durations) == pytest.approx([97 / 16, 97 / 8], abs=0.01)
    assert not editor.errors, "\n".join(editor.errors)


def test_an_errors_text_stays_text(editor):
    editor.open(shipped("toy_demo"))
    markup = "<img src=x onerror='window.broken = true'>"
    status = {"node": "6", "prompt_id": "p", "phase": "failed", "text": markup, "notes": [markup]}
    status["workflow"] = editor.page.evaluate("app.graph.id")
    editor.page.evaluate("status => app.api.dispatchCustomEvent('sparsp.status', status)", status)
    assert editor.page.locator(".sparsp .text").inner_text() == markup
    assert editor.page.locator(".sparsp img").count() == 0


def test_ten_minutes_play_across_segments_seek_and_loop_in_bounded_memory(open_editor, server):
    mp4.write_segment(server.base / "input" / "three.mp4", np.zeros((48, 32, 32, 3), np.uint8), 16, 20, lambda: None)
    page = open_editor().page
    page.evaluate(
        """async () => {
            const { Player } = await import("/extensions/comfyui-sparsp/player.js");
            const player = new Player((error) => (window.failure = error.message));
            player.clear();
            document.body.prepend((window.video = player.video));
            const url = "/view?filename=three.mp4&type=input";
            player.play(Array.from({ length: 200 }, (_, i) => ({ url, start: 3 * i, stop: 3 * i + 3 })), null);
            window.held = () => {
                const ranges = video.buffered;
                return Array.from({ length: ranges.length }, (_, i) => ranges.end(i) - ranges.start(i));
            };
        }"""
    )
    page.wait_for_function("video.currentTime > 0")
    for start in (2.5, 302.5, 101.5):
        page.evaluate(f"video.currentTime = {start}")
        page.wait_for_function(
            f"video.currentTime > {start + 1} && video.buffered.end(video.buffered.length - 1) > {start + 15}"
        )
        page.wait_for_function("held().length === 1")  # no gap, and nothing left from before the seek
        assert page.evaluate("held()")[0] <= 36
        assert page.evaluate("video.duration") == pytest.approx(600, abs=0.01)
    page.evaluate("video.currentTime = 599")
    page.wait_for_function("video.currentTime > 0.5 && video.currentTime < 10")
    page.wait_for_function("Math.abs(video.duration - 600) < 0.01")
    assert page.evaluate("window.failure") is None


@pytest.fixture
def exported(editor):
    def export(name):
        editor.open(shipped(name))
        return editor.page.evaluate("async () => (await app.graphToPrompt()).output")

    return export


@pytest.mark.parametrize("name", NAMES)
def test_a_workflow_exports_to_its_twin(exported, server, name):
    info = server.request("/object_info")

    def known(graph):
        """Without the inputs that this ComfyUI's stock nodes do not have yet."""
        names = {key: [entry.name for entry in inputs_of(info[node["class_type"]])] for key, node in graph.items()}
        return {
            key: {**node, "inputs": {name: node["inputs"].get(name) for name in names[key]}}
            for key, node in graph.items()
        }

    assert known(exported(name)) == known(replica(name))
