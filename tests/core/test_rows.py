"""A batch's rows, as spreadsheets save them, and the inputs that they and --set name."""

import copy
import csv

import pytest

from sparsp_core.cli import inputs, rows
from sparsp_core.errors import InputError

GRAPH = {
    "1": {
        "class_type": "Make",
        "_meta": {"title": "Wan 2.2"},
        "inputs": {"text": ["2", 0], "seed": 7, "cfg": 1, "colour": "red"},
    },
    "2": {"class_type": "Text", "inputs": {"value": "a boat"}},
}
_GROWING = {"template": {"prefix": "ref_image_", "max": 3, "input": {"required": {"ref_image": ["IMAGE", {}]}}}}
_REQUIRED = {
    "text": ["STRING"],
    "seed": ["INT", {"min": 0}],
    "cfg": ["FLOAT", {"max": 9}],
    "colour": [["red", "green"]],
}
_OPTIONAL = {"ref_images": ["COMFY_AUTOGROW_V3", _GROWING], "keep": ["BOOLEAN"], "model": ["MODEL"]}
INFO = {"Make": {"input": {"required": _REQUIRED, "optional": _OPTIONAL}}}


def prompts(tmp_path, content, seeds=(), encoding="utf-8"):
    (tmp_path / "rows.csv").write_bytes(content.encode(encoding))
    found = rows.videos(rows.read(tmp_path / "rows.csv"), GRAPH, INFO, seeds, [])
    return {video.name: video.prompt(GRAPH, ["sent.png"] * len(video.uploads))["1"]["inputs"] for video in found}


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")])
def test_a_table_is_read_as_spreadsheets_save_it(tmp_path, separator, encoding):
    content = 'My batch\r\nwan 2.2.text| Make.CFG |1.colour|\r\n"é, a;\n""b"""|"2,5"|Green|\r\n|||\r\n|| green\r\n'
    assert prompts(tmp_path, content.replace("|", separator), encoding=encoding) == {
        "row003_seed7": {"text": 'é, a;\n"b"', "seed": 7, "cfg": 2.5, "colour": "green"},
        "row005_seed7": GRAPH["1"]["inputs"] | {"colour": "green"},
    }


def test_one_column_may_have_commas_and_a_rows_own_seed_goes_before_the_batchs(tmp_path):
    assert prompts(tmp_path, "1.text\na, b; c\n")["row002_seed7"]["text"] == "a, b; c"
    made = prompts(
        tmp_path, "1.text,1.seed,Remarks\na,,x\nb,18446744073709551615\nc,1.234.567", rows.seeds_in("1, 3 - 4")
    )
    assert [each["seed"] for each in made.values()] == [1, 3, 4, 2**64 - 1, 1234567]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1.seed\n5\n1.23457E+14", r"Row 3, column 1\.seed: .* lost digits"),
        ("1.seed\n1.000", "whole number"),
        ("1.cfg;1.colour\n10;blue\nnan;red", r"(?s)Row 2, column 1\.cfg.*red, green.*Row 3"),
        ("1.cfg,1.text\n2,a,b", "Row 2, column 3: 'b' is under no heading"),
        ("1.cfg,Make.cfg\n1,2", "two columns"),
        ("1.steps\n1", "has no input 'steps'"),
        ('1.text\n"open\nmore', "quotation mark"),
        ("1.ref_images.ref_image_0\ngone.png", "no picture"),
        ("1.ref_images.ref_image_0\nrows.csv", "not a picture"),
        ("prompt\na boat", "needs a header"),
    ],
)
def test_a_mistake_is_named_with_its_row_and_column(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        prompts(tmp_path, content)


def test_set_names_dotted_and_absent_inputs_replaces_a_link_and_points_to_upload(tmp_path):
    graph = copy.deepcopy(GRAPH)
    for assignment in ("Wan 2.2.text=a fox", "make.keep=Off", '1.ref_images.ref_image_2=["2", 0]'):
        inputs.assign(graph, assignment, INFO)
    assert graph["1"]["inputs"] == GRAPH["1"]["inputs"] | {
        "text": "a fox",
        "keep": False,
        "ref_images.ref_image_2": ["2", 0],
    }
    (tmp_path / "a.png").touch()
    for assignment, message in (
        ("1.model=3", "takes a link"),
        (f"1.ref_images.ref_image_0={tmp_path}/a.png", "--upload"),
    ):
        with pytest.raises(InputError, match=message):
            inputs.assign(graph, assignment, INFO)


def test_text_in_the_results_stays_text(tmp_path):
    rows.write(tmp_path / "out.csv", iter([["=1+1", " @a", "-2+3", -1, 123456789012345678, "a;=b"]]), ",")
    (read,) = csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert read == ["'=1+1", "' @a", "'-2+3", "-1", "'123456789012345678", "a;=b"]
