"""The `templates` command, on small workflows and on the templates that ComfyUI installs."""

import json
import re

import pytest

from sparsp_core.cli.main import main
from sparsp_core.models import templates
from sparsp_core.models.registry import ADAPTERS


def workflow(file, *more, cfg=1):
    nodes = [("UNETLoader", file), ("CFGGuider", cfg), ("SamplerCustomAdvanced",), *((kind,) for kind in more)]
    inside = [{"type": kind, "mode": 0, "widgets_values": values} for kind, *values in nodes]
    return {"nodes": [{"type": "SaveVideo"}], "definitions": {"subgraphs": [{"nodes": inside}]}}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (workflow("Wan2_1-I2V-14B.safetensors"), ("WAN21", "split", True)),
        (workflow("wan2.2_ti2v_5B_fp16.safetensors"), ("WAN22", "split", True)),
        (workflow("wan2.2_bernini.safetensors", "BerniniConditioning"), ("WAN21", "split", False)),
        (workflow("humo_17B.safetensors"), ("WAN21_HuMo", "split", False)),
        (workflow("fasth3.safetensors", "BlockSparseAttention"), ("MiniMaxH3", "split", True)),
        (workflow("minimax_h3.safetensors", "MiniMaxH3FunControlNetApply"), ("MiniMaxH3", "split", False)),
        (workflow("mochi_preview.safetensors", cfg=4.5), ("GenmoMochi", "lanes", False)),
        (workflow("mochi_preview.safetensors"), ("GenmoMochi", "one card", False)),
        (workflow("next.safetensors", "NextImageToVideo"), ("next.safetensors", "unknown", False)),
    ],
)
def test_a_verdict_and_its_cause(given, expected):
    verdict = templates.judge(given)
    assert (verdict.model, verdict.speed, verdict.long) == expected
    assert bool(verdict.why) != verdict.long


def test_a_bypassed_node_does_not_count_and_a_picture_is_no_video():
    given = workflow("wan2.2_bernini.safetensors", "BerniniConditioning")
    given["definitions"]["subgraphs"][0]["nodes"][-1]["mode"] = 4
    assert templates.judge(given).long
    assert templates.judge(workflow("z_image_turbo.safetensors", "KlingImageToVideoWithAudio")) is None


def test_every_family_is_known_by_a_files_name():
    assert set(ADAPTERS) - set(templates._CLASSES.values()) == {"HunyuanVideoI2V"}  # it is judged as HunyuanVideo


def test_a_folder_with_other_files_in_it(tmp_path, capsys):
    files = {"mine": workflow("ltx-video.safetensors"), "index": [{"templates": []}], "odd": {"nodes": [1]}}
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    (tmp_path / "cut.json").write_text('{"nodes": [')
    assert main(["templates", "--folder", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"(\w+)\.json is left out", printed) == ["cut", "odd"]
    assert re.search(r"^mine +LTXV +split +yes$", printed, re.MULTILINE)
    assert "1 local video templates: 1 split" in printed
    assert main(["templates", "--folder", str(tmp_path / "none")]) == 1
    assert "is not a folder" in capsys.readouterr().err


def test_the_installed_templates_are_all_known(capsys):
    assert main(["templates"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^video_wan2_2_14B_i2v +WAN21 +split +yes$", printed, re.MULTILINE)
    assert "0 unknown" in printed
    assert "left out" not in printed
