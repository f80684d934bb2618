"""The rings, the link test and the protocol's parsers."""

import contextlib
import json
import queue
import random
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsp_core.errors import WorkerError
from sparsp_core.pool import links, startup
from sparsp_core.pool.devices import Device
from sparsp_core.transport import values, wiring
from sparsp_core.transport.mesh import Mesh
from sparsp_core.transport.message import Header, ProtocolError


def content(number, size):
    return (torch.arange(size) * 7 + number).to(torch.uint8)


def test_the_rings_survive_random_sizes_and_delays():
    dice, ends = random.Random(0), wiring.wire(3)
    inboxes, losses = {me: queue.SimpleQueue() for me in ends}, []

    def slowly(me):
        own = random.Random(me)
        return lambda message: (time.sleep(own.choice([0, 0, 0, 0.01])), inboxes[me].put(message))

    meshes = {
        me: Mesh(end, torch.device("cpu"), slowly(me), lambda *loss: losses.append(loss)) for me, end in ends.items()
    }
    expected = {me: {sender: [] for sender in ends} for me in ends}
    ring = wiring.SLOTS * wiring.SMALL_SLOT_BYTES
    for number in range(300):
        sender, *readers = dice.sample(list(ends), dice.randint(2, 4))
        size = (
            ring + 12345
            if number % 50 == 0
            else dice.choice([0, 1, 1000, wiring.SMALL_SLOT_BYTES, dice.randrange(3 << 20)])
        )
        meshes[sender].send(
            readers, "data", {"number": number}, [content(number, size), torch.tensor(0.5, dtype=torch.bfloat16)]
        )
        for reader in readers:
            expected[reader][sender].append((number, size))
    for me, inbox in inboxes.items():
        while any(expected[me].values()):
            message = inbox.get(timeout=120)
            number, size = expected[me][message.sender].pop(0)
            assert (message.body, message.tensors[1]) == ({"number": number}, 0.5)
            assert torch.equal(message.tensors[0], content(number, size))
    assert not losses
    for mesh in meshes.values():
        mesh.close()


def test_a_link_that_stalls_falls_back(monkeypatch):
    monkeypatch.setattr(links, "LINK_SECONDS", 4)
    started = startup.start([Device()] * 2, "distributed", "tests.core.faulty_services:Stalling", {}, lambda: None)
    started.pool.close()
    assert started.transport == "shared"
    assert "The distributed transport failed its test" in started.notes[0]


def test_a_link_that_changes_bytes_is_never_used():
    with pytest.raises(WorkerError, match=r"No link.*wrong bytes arrived from cpu"):
        startup.start([Device()] * 2, "auto", "tests.core.faulty_services:Corrupting", {}, lambda: None)


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
words = st.sampled_from(["tensor", "dtype", "dict", "set", "size", "list", "torch.float32"])
nested = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(leaves, inner), max_leaves=12
)
json_like = st.recursive(leaves | words, lambda inner: st.lists(inner, max_size=5) | st.just({}), max_leaves=12)


@given(nested)
def test_plain_values_arrive_as_they_were(value):
    tensors = []
    packed = json.dumps(values.pack([value, torch.ones(2), torch.bfloat16, torch.Size([1, 2])], tensors))
    got = values.unpack(json.loads(packed), tensors)
    assert (got[0], got[1].tolist(), got[2:]) == (value, [1, 1], [torch.bfloat16, torch.Size([1, 2])])


@given(
    st.binary(max_size=40)
    | st.tuples(words, st.just({}), json_like, leaves, leaves).map(lambda parts: json.dumps(parts).encode())
)
def test_a_header_is_sound_or_refused(data):
    with contextlib.suppress(ProtocolError):
        header = Header.decode(data)
        assert Header.decode(header.encode()) == header


@given(st.tuples(words, json_like).map(list))
def test_a_packed_value_is_plain_or_refused(packed):
    with contextlib.suppress(ProtocolError):
        assert values.is_plain(values.unpack(packed, [torch.ones(1)]))
