"""The panel with segments that have sound."""

import numpy as np

from sparsp_core.video import aac, mp4
from tests.core.test_sound import streamed


def test_sound_plays_in_one_piece_as_segments_replace_drafts_and_the_button_mutes_it(open_editor, server):
    folder, parts = server.base / "input", {"blocks": [], "drafts": []}
    for segment in streamed(folder, [41, 40, 33, 36], 25, 24000, 25).written:
        frames, draft = range(segment.first_frame, segment.first_frame + segment.frames), f"draft{segment.index}.mp4"
        mp4.write_draft(
            folder / draft, np.zeros((5, 48, 48, 3), np.uint8), len(frames) / 25, aac.silence(frames, 25, 24000)
        )
        place = {"first_frame": frames.start, "frames": len(frames)}
        parts["blocks"].append(place | {"file": segment.path.name})
        parts["drafts"].append(place | {"file": draft, "steps": 1})
    page = open_editor().page
    page.evaluate(
        """async ({ blocks, drafts }) => {
            const { Panel } = await import("/extensions/comfyui-sparsp/panel.js");
            window.panel = new Panel((file) => `/view?filename=${file}&type=input`, () => {});
            panel.root.style = "position: fixed; z-index: 9999; width: 440px; height: 340px; left: 300px; top: 200px";
            document.body.prepend(panel.root);
            const status = { phase: "sampling", text: "", fps: 25, sound: true, trimmed_blocks: 0, steps: 2 };
            const run = { status: { ...status, block_steps: [1, 1, 1, 1] }, drafts: [drafts], previews: {} };
            window.show = (final) => panel.show(Object.assign(run, { blocks: [blocks.slice(0, final)] }));
            window.finals = () => [...panel.player.stream.held.values()].filter(({ draft }) => !draft).length;
            show(0);
            window.video = panel.player.video;
        }""",
        parts,
    )
    page.wait_for_function("video.currentTime > 0 && panel.player.stream.held.size === 4")
    for final in range(1, 5):
        page.evaluate(f"show({final})")
        page.wait_for_function(f"finals() === {final} && !panel.player.stream.busy")
        assert page.evaluate("[video.buffered.length, video.buffered.start(0), video.buffered.end(0) > 5.99]") == [
            1,
            0,
            True,
        ]
    page.get_by_role("button", name="Unmute").click()
    page.evaluate(
        """() => {
            const context = new AudioContext();
            const analyser = context.createAnalyser();
            context.createMediaElementSource(video).connect(analyser).connect(context.destination);
            window.level = () => {
                const samples = new Float32Array(analyser.fftSize);
                analyser.getFloatTimeDomainData(samples);
                return Math.max(...samples);
            };
        }"""
    )
    page.wait_for_function("video.currentTime > 4.7 && level() > 0.3")
    page.get_by_role("button", name="Mute", exact=True).click()
    page.wait_for_function("video.muted && level() === 0")
    assert "stopped" not in page.locator(".sparsp .text").inner_text()
