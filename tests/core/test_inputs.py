"""What people type or bring: devices, timelines and workflow files."""

import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparsp_core.blocks import timeline
from sparsp_core.cli import inputs, workflow
from sparsp_core.errors import InputError
from sparsp_core.pool import devices
from sparsp_core.pool.devices import Device


@pytest.mark.parametrize(
    "text", ["0,1,3", " 0, 1 ,3, ", "0 1 3", "CUDA:0;cuda: 1;GPU3", "[0, 1, 3]", "cuda 0 + cuda 1 + cuda 3"]
)
def test_devices_are_read_however_they_are_typed(text):
    assert devices.parse(text) == (0, 1, 3)


def written(entry):
    return "cpu" if entry is None else "{}:{}".format(*entry) if isinstance(entry, tuple) else str(entry)


@given(st.text() | st.text("cpudagto:, ;0123456789-"))
def test_any_devices_text_is_read_or_refused(text):
    with contextlib.suppress(InputError):
        found = devices.parse(text)
        assert len(devices.own(found)) <= 16
        assert devices.parse(",".join(map(written, found))) == found


@pytest.mark.parametrize("text", ["-1", "0; rm -rf /", "auto,0", "1.5", ",".join(["cpu"] * 17)])
def test_a_bad_devices_text_is_refused(text):
    with pytest.raises(InputError, match="devices"):
        devices.parse(text)


@pytest.fixture
def three_cards(monkeypatch):
    cards = [Device(index, "RTX", f"uuid{index}") for index in range(3)]
    monkeypatch.setattr(devices, "list_cards", lambda mask: cards if mask is None else [Device(0, "RTX", "uuid2")])


def test_auto_takes_every_card_that_the_users_mask_allows(three_cards):
    assert [card.name for card in devices.resolve((), None)] == ["cuda:0", "cuda:1", "cuda:2"]
    (only,) = devices.resolve((), "2")
    assert (only.name, only.environment()["CUDA_VISIBLE_DEVICES"]) == ("cuda:2", "2")


def test_a_list_from_a_larger_machine_says_what_is_missing(three_cards):
    with pytest.raises(InputError, match=r"cuda:3, which does not exist.*cuda:2 \(RTX\).*auto"):
        devices.resolve((0, 3), None)
    with pytest.raises(InputError, match="cuda:0, which is hidden by CUDA_VISIBLE_DEVICES"):
        devices.resolve((0,), "2")


times = st.floats(allow_nan=True) | st.floats(0, 30)


@given(st.lists(st.tuples(times, times), max_size=5), st.floats(0, 60))
def test_a_timeline_is_refused_or_its_shares_add_up(entries, seconds):
    chain = [["first", {}]]
    for start, fade in entries:
        with contextlib.suppress(InputError):
            chain = timeline.extend(chain, [["later", {}]], start, fade)
    cues = [timeline.cue(values) for _, values in chain]
    shares = timeline.shares(cues, seconds)
    assert cues == sorted(set(cues))
    assert sum(shares.values()) == pytest.approx(1)
    assert all(share >= 0 and (cue[0] <= seconds or not share) for cue, share in shares.items())


def test_timeline_entries_out_of_order_are_named():
    with pytest.raises(InputError, match="start_seconds is 2, but the previous prompt starts at 5"):
        timeline.extend(timeline.extend([["a", {}]], [["b", {}]], 5, 1), [["c", {}]], 2, 1)


GRAPH = {
    "3": {
        "class_type": "SparSPSampler",
        "_meta": {"title": "Wan 2.2 é"},
        "inputs": {"seed": 1, "cfg": 1, "save_output": True, "filename_prefix": "a"},
    }
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_workflow_file_from_windows_is_read(tmp_path, encoding):
    (path := tmp_path / "w.json").write_bytes(
        json.dumps(GRAPH, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    )
    graph = workflow.read(path)
    for assignment in (
        "wan 2.2 É.Seed = 18446744073709551615",
        "3.cfg=2.5",
        "SparSP Sampler.save-output=Off",
        "3.filename_prefix=1=2",
    ):
        inputs.assign(graph, assignment)
    assert graph["3"]["inputs"] == {"seed": 2**64 - 1, "cfg": 2.5, "save_output": False, "filename_prefix": "1=2"}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("9.seed=1", "No nodes are called '9'"),
        ("3.sed=1", "no input 'sed'"),
        ("3.seed=x", "takes a number"),
        ("seed", "NODE.INPUT=VALUE"),
    ],
)
def test_a_bad_assignment_is_named(assignment, message):
    with pytest.raises(InputError, match=message):
        inputs.assign(json.loads(json.dumps(GRAPH)), assignment)


def test_an_editor_file_gets_told_how_to_export():
    with pytest.raises(InputError, match=r"Export \(API\)"):
        workflow.read(Path(__file__).parents[2] / "workflows" / "toy_demo.json")
