"""run --each, on real servers."""

import csv
import json
import subprocess

import pytest
from PIL import Image

from sparsp_core.cli.main import main
from tests.server import kit
from tests.server.test_headless import PROGRAM


def arguments(tmp_path, graph, table, *more):
    (tmp_path / "w.json").write_text(json.dumps(graph.nodes))
    (tmp_path / "rows.csv").write_text(table, encoding="utf-8-sig")
    return [
        "run",
        str(tmp_path / "w.json"),
        "--each",
        str(tmp_path / "rows.csv"),
        "--output",
        str(tmp_path / "out"),
        *more,
    ]


def results(tmp_path):
    text = (tmp_path / "out" / "batch_results.csv").read_text("utf-8-sig")
    return list(csv.DictReader(text.splitlines(keepends=True), delimiter=";"))


def test_a_batch_goes_past_a_failure_and_then_makes_only_what_is_missing_or_changed(server, tmp_path, capsys):
    graph = kit.toy_job(server, seconds=1, steps=1)
    graph.nodes["4"]["inputs"]["start_image"] = [graph.add("LoadImage", "Start", image="none.png").node, 0]
    del graph.nodes[graph.saved.node]
    Image.new("RGB", (8, 8), "red").save(tmp_path / "é.png")
    head = "SparSPToyPrompt.colour;SparSPWanLongVideo.seconds;Start.image;SparSPPool.devices\n"

    def run(table):
        before = len(server.request("/history"))
        code = main(arguments(tmp_path, graph, head + table, "--seeds", "1,2", "--server", server.address))
        return code, len(server.request("/history")) - before

    assert run("Green;1;é.png\npink;1;é.png") == (1, 0)
    assert "Row 3, column SparSPToyPrompt.colour" in capsys.readouterr().err
    assert run("Green;1;é.png\n;;é.png;tpu\n blue;0,5;é.png") == (1, 6)
    found = results(tmp_path)
    assert [each["file"] for each in found] == [
        "row002_seed1.mp4",
        "row002_seed2.mp4",
        "",
        "",
        "row004_seed1.mp4",
        "row004_seed2.mp4",
    ]
    assert "'tpu'" in found[2]["error"]
    assert [kit.frames_in(tmp_path / "out" / found[n]["file"]) for n in (0, 4)] == [17, 9]
    (tmp_path / "out" / "row002_seed2.mp4").unlink()
    assert run("Green;1;é.png\n;;é.png\n blue;0,5;é.png") == (0, 3)
    assert run(" blue;0,5;é.png\nGreen;1;é.png") == (0, 0)
    Image.new("RGB", (8, 8), "blue").save(tmp_path / "é.png")
    assert run("Green;1;é.png") == (0, 2)
    assert len(list(tmp_path.glob("out/*.mp4"))) == 8


@pytest.mark.parametrize("way", ["--wait", "a second server"])
def test_a_row_whose_server_dies_goes_on_there_or_elsewhere(host, server, tmp_path, way):
    base = tmp_path / "doomed"
    with kit.start(host, base, forked=True) as doomed:
        graph = kit.toy_job(server, seconds=12, pause=0.01, seed=31 + len(way))
        (base / "gate").touch()
        more = ["--server", doomed.address, *(["--wait"] if way == "--wait" else ["--server", server.address])]
        table = "SparSPToyPrompt.colour;SparSPToyPrompt.shape\nred;\n" + "blue;\n" * (way != "--wait")
        with subprocess.Popen([*PROGRAM, *arguments(tmp_path, graph, table, *more)]) as process:
            try:
                assert kit.eventually((base / "held").exists, 120)
                doomed.process.kill()
                (base / "gate").unlink()
                if way == "--wait":
                    doomed.restart()
                assert process.wait(200) == 0
                assert way != "--wait" or doomed.request("/sparsp/runs")[0]["status"]["report"]["resumed_blocks"] > 0
            finally:
                process.kill()
    assert {kit.frames_in(tmp_path / "out" / each["file"].split()[0]) for each in results(tmp_path)} == {193}
