"""The file of `doctor --full` identifies neither its user nor their machines."""

import getpass
import json
import logging
import re
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparsp_core.diagnostics.report_file import redact, report_file
from sparsp_core.remote import machines, tls


@pytest.fixture
def private(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "Zoë")
    monkeypatch.setattr(socket, "gethostname", lambda: "zebra-pc.lan")
    monkeypatch.setenv("HF_TOKEN", "hf_zzzzzzzz")


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (r"Error loading C:\Users\Ann O'Hara\my lib.dll: denied", "Error loading <path>: denied"),
        (str(OSError(2, "Not found", r"D:\Ann's work\a b.txt")), '[Errno 2] Not found: "<path>"'),
        (r"open \\nas\share\models failed, twice", "open <path>, twice"),
        ("[enforce fail at C:/actions/alloc_cpu.cpp:121] data. Try", "[enforce fail at <path>. Try"),
        ("['/usr/bin/gcc', '-I/home/ann/include', '-o'] failed", "['<path>', '-o'] failed"),
        ("gcc -I/home/ann/include", "gcc <path>"),
        ("in /" + "ann/" * 12 + "my_videos/a", "in <path>"),
        ("sent " + "Ab0+" * 16, "sent <key>"),
        ("see ~/ann/notes", "see <path>"),
        ('File "/elsewhere/ann/a.py", line 3', 'File "<path>", line 3'),
        ("ZOË on Zebra-PC, in torchinductor_zoë", "<name> on <name>, in torchinductor_<name>"),
        ("zebra-pc.office.example failed", "<name> failed"),
        ("from [192.0.2.7]:29500 to 2001:db8::7 by tcp://ann:1", "from [<address>]:29500 to <address> by <address>"),
        ("Bearer hf_zzzzzzzz on GPU-0a1b2c3d-0000-1111-2222-333344445555", "Bearer <key> on GPU-<id>"),
    ],
)
def test_what_identifies_is_taken_out(private, text, left):
    assert redact(text) == left


def test_figures_stay(private):
    text = "cuda:0 RTX 4090: 165.00 TFLOP/s, link 5.3 GB/s, a / b, a // b, torch 2.9.1+cu128, 18:09:19, std::bad_alloc"
    assert redact(text) == text


@given(
    st.sampled_from(["/", "C:\\", "c:/", "\\\\", "~/"]),
    st.lists(st.from_regex(r"QQ([ .,'()é_-]{1,2}QQ)?", fullmatch=True), max_size=3),
    st.sampled_from(["{}", "in {} now", "({})", "'{}'", "{!r}", "file={}"]),
)
def test_no_folder_of_a_path_is_left(root, folders, form):
    assert "QQ" not in redact(form.format(root + ("\\" if "\\" in root else "/").join([*folders, "QQ.txt"])))


def test_lines_warnings_and_the_error_that_ends_it_are_all_redacted(private, tmp_path, monkeypatch):
    tls.write(key := tmp_path / "attic.key")
    (listed := tmp_path / "list.json").write_text(json.dumps({"attic": {"address": "gpubox:9", "key_file": key.name}}))
    monkeypatch.setenv(machines.VARIABLE, str(listed))
    with pytest.raises(FileNotFoundError), report_file(path := tmp_path / "report") as write:
        write("attic:0 at gpubox works")
        assert path.read_text() == "<name>:0 at <name> works\n"  # at once, in case of a crash
        logging.warning("Zoë sent %s and more", key.read_text())
        (tmp_path / "Mes vidéos").read_bytes()
    text = path.read_text(encoding="utf-8")
    assert re.search(r"log: <name> sent <key>\n.*log: <key>\n.*and more", text)
    assert 'Module "tests.core.test_report_file", line' in text
    assert text.endswith("FileNotFoundError: [Errno 2] No such file or directory: '<path>'\n")
    assert not [word for word in (tmp_path.name, __file__, *key.read_text().splitlines()) if word in text]
