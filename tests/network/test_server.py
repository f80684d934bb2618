"""Who gets what from serve, and what a workflow can make ComfyUI connect to."""

import contextlib
import dataclasses
import json
import socket
import ssl
import stat
import time

import psutil
import pytest

from sparsp_core.cli.main import main
from sparsp_core.errors import InputError, MachineError
from sparsp_core.remote import machines
from sparsp_core.remote import tls as line
from sparsp_core.remote.tls import TlsSocket
from tests.host.kit import node


def first_bytes(port, tls):
    with contextlib.suppress(OSError), contextlib.closing(TlsSocket.dial(("127.0.0.1", port), tls)) as line:
        line.send_json(want="offer", caller="test")
        return line.read()
    return b""


def test_serve_listens_only_where_it_is_told_and_keeps_its_key_to_itself(attic):
    listening = [each.laddr for each in attic.process.net_connections() if each.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", attic.port)]
    assert stat.S_IMODE(attic.key_file.stat().st_mode) == 0o600
    secret = attic.key_file.read_text().splitlines()[1]
    assert secret not in attic.printed + attic.log.read_text() + " ".join(attic.process.cmdline())


def test_without_the_key_a_peer_gets_nothing(attic, tmp_path):
    line.write(other := tmp_path / "other.key")
    trusting = line.context(other, serving=False), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for tls in trusting:  # one shows another key, and one shows none
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        assert first_bytes(attic.port, tls) == b""
    assert b"devices" in first_bytes(attic.port, line.context(attic.key_file, serving=False))


def test_a_wrong_key_is_named_and_auto_goes_on_without_the_machine(attic, relist, tmp_path):
    from sparsp_core.engine import pools

    line.write(tmp_path / "other.key")
    (tmp_path / "text.key").write_text("hello")
    for file, cause in ("other.key", "has another key"), ("text.key", "not a key file"), ("no.key", "cannot be read"):
        relist(attic=attic.entry | {"key_file": file})
        with pytest.raises(MachineError, match=f"attic .*{cause}"):
            node("SparSPPool", devices="cpu,attic:0")
        (only,), (note,) = pools.find_all(node("SparSPPool"))
        assert only.name == "cpu"
        assert cause in note


def test_silent_connections_do_not_keep_the_owner_out(attic, listed):
    with contextlib.ExitStack() as stack:
        for number in range(80):
            stack.enter_context(socket.create_connection(("127.0.0.1", attic.port))).sendall(b"\x16" * (number % 2))
        assert len(machines.listed()["attic"].dial("offer")[1]["devices"]) == 2


@pytest.mark.parametrize("devices", ["attic:0,cellar:0", "{address}", "attic:0,{address}", "attic:0,localhost:0"])
def test_an_unlisted_machine_or_an_address_is_refused_with_no_connection(cable, devices):
    with pytest.raises(InputError, match="SPARSP_MACHINES"):
        node("SparSPPool", devices=devices.format(address=cable.address))
    node("SparSPPool", devices="cpu,cpu")
    assert cable.connections == 0


def test_names_are_read_however_they_are_typed_and_a_missing_device_is_named(listed):
    from sparsp_core.engine import pools

    found = pools.find_all(node("SparSPPool", devices=" ATTIC : 1; cpu"))[0]
    assert [device.name for device in found] == ["cpu", "attic:1"]
    with pytest.raises(InputError, match="attic:2, but that machine offers only attic:0"):
        node("SparSPPool", devices="attic:2")


def test_versions_are_named_and_those_that_matter_are_refused(listed, monkeypatch):
    from sparsp_core.engine import pools

    ours, settings = pools.own_versions(), node("SparSPPool", devices="attic:0")
    monkeypatch.setattr(pools, "own_versions", lambda: ours | {"torch": "2.1.0"})
    assert f"torch {ours['torch']} where this one has 2.1.0" in pools.find_all(settings)[1][0]
    for name in "SparSP", "ComfyUI":
        monkeypatch.setattr(pools, "own_versions", lambda name=name: ours | {name: "older"})
        with pytest.raises(MachineError, match=f"attic has {name} .* where this one has older"):
            pools.find_all(settings)
        assert len(pools.find_all(dataclasses.replace(settings, devices="auto"))[0]) == 1


def test_a_machine_that_is_switched_off_is_waited_for_only_once(cable, monkeypatch):
    from sparsp_core.engine import pools
    from sparsp_core.remote import tls as line

    monkeypatch.setattr(line, "ANSWER_SECONDS", 1)
    cable.is_cut = True
    for _ in range(4):
        assert "does not answer" in pools.find_all(node("SparSPPool"))[1][0]
    assert cable.connections <= 3  # for eight questions
    cable.is_cut = False
    time.sleep(1.2)
    assert len(pools.find_all(node("SparSPPool"))[0]) == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_list_may_be_saved_as_windows_does(tmp_path, monkeypatch, encoding):
    (path := tmp_path / "m.json").write_text('{"PC-2": {"address": " [::1]:8190", "key_file": "a.key"}}', encoding)
    monkeypatch.setenv(machines.VARIABLE, f'"{path}"')
    assert machines.listed() == {"pc-2": machines.Machine("pc-2", ("::1", 8190), tmp_path / "a.key")}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": {"key_file": "C:\\keys"}}', "is not JSON"),
        ("[]", "does not list machines"),
        ('{"a": {"address": "h:1"}}', "lacks its address or key_file"),
        ('{"a": {"address": "h", "key_file": "k"}}', "HOST:PORT"),
        ('{"cuda": {}}', "has the name 'cuda'"),
        (json.dumps({f"m{n}": {} for n in range(9)}), "over the limit"),
    ],
)
def test_a_bad_list_says_what_is_wrong(tmp_path, monkeypatch, text, cause):
    (path := tmp_path / "m.json").write_text(text)
    monkeypatch.setenv(machines.VARIABLE, str(path))
    with pytest.raises(InputError, match=cause):
        machines.listed()


def test_serve_has_no_default_address_and_says_what_is_wrong_with_one(attic, capsys):
    key = ["--key-file", str(attic.key_file)]
    with pytest.raises(SystemExit):
        main(["serve", *key])
    for address, cause in (":8190", "HOST:PORT"), (attic.entry["address"], "cannot listen"):
        assert main(["serve", "--listen", address, *key]) == 1
        assert cause in capsys.readouterr().err
