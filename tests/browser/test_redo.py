"""Marking a range of a film in the player, and redoing it."""

from sparsp_core.storage import takes
from tests.server.kit import eventually, path_of


def test_a_marked_range_of_the_toy_film_is_redone_into_a_new_take(editor, server):
    def report_after(earlier):
        reports = [run["status"].get("report") for run in editor.runs()]
        return next((report for report in reports if report and report != earlier), None)

    editor.open_template("toy_film")
    editor.set("Sampler", steps=2)
    editor.press_run()
    first = eventually(lambda: report_after(None), 150)
    editor.button("Redo").wait_for()
    assert editor.page.locator(".sparsp .blocks [data-cut]").count() == len(first["cuts"]) == 1
    editor.button("Redo").click()
    editor.wait_for_text("Mark a range first")
    for name, seconds in (("From", 4.5), ("To", 5.5)):
        editor.page.evaluate(
            "([video, time]) => { video.pause(); video.currentTime = time; }",
            [editor.page.locator(".sparsp video").element_handle(), seconds],
        )
        editor.wait_for_video(f"!video.seeking && video.currentTime === {seconds}")
        editor.button(name).click()
    assert editor.page.locator(".sparsp .blocks [data-marked]").count() == 1
    editor.screenshot("redo")
    editor.button("Redo").click()
    second = eventually(lambda: report_after(first), 150)
    old, new = (takes.read(path_of(server, report["takes"][0]))[0][0] for report in (first, second))
    assert (old != new).movedim(2, 0).flatten(1).any(1).nonzero()[:, 0].tolist() == list(range(19, 24))
    assert (second["cuts"], second["window_passes"]) == (first["cuts"], 2 * 2)  # the second scene has two windows
