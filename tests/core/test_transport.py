"""The rings and the turns, on CPUs and on pretended cards, and the protocol's parsers."""

import contextlib
import gc
import json
import random
import threading
import time
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsp_core.transport import values, wiring
from sparsp_core.transport.link import Link
from sparsp_core.transport.message import Header, ProtocolError
from tests.core.meshes import Cards, Meshes, Rendezvous, content, until

SLOT = wiring.SMALL_SLOT_BYTES
RING = wiring.SLOTS * SLOT


@pytest.fixture(params=["cpu", "card"])
def cards(request, monkeypatch):
    return Cards(monkeypatch) if request.param == "card" else None


def computed(cards, tensor):
    return cards.computing(tensor) if cards else tensor


@pytest.mark.parametrize("carried", [False, True], ids=["rings", "turns"])
def test_messages_survive_random_sizes_and_delays(cards, carried):
    """With turns, a send blocks until its receive, so two ends that disagreed on the order would hang."""
    dice = random.Random(0)
    with Meshes(4, lambda: time.sleep(dice.choice([0, 0, 0, 0.005]))) as meshes:
        rendezvous = Rendezvous(meshes) if carried else None
        expected = {me: {sender: [] for sender in meshes.all} for me in meshes.all}
        for number in range(200):
            sender, *readers = dice.sample(list(range(4)), dice.randint(2, 4))
            readers += [wiring.HOST] * (not carried and number % 3 == 0)
            size = RING + 12345 if number % 70 == 0 else dice.choice([0, 1, 1000, SLOT, dice.randrange(3 << 20)])
            tensors = [computed(cards, content(number, size)), torch.full([size % 2], 0.5, dtype=torch.bfloat16)]
            meshes.all[sender].send(readers, "data", {"number": number}, tensors)
            for reader in readers:
                expected[reader][sender].append((number, size))
        for me in meshes.all:
            while any(expected[me].values()):
                message = meshes.get(me)
                number, size = expected[me][message.sender].pop(0)
                assert (message.body, message.tensors[1].tolist()) == ({"number": number}, [0.5] * (size % 2))
                assert torch.equal(message.tensors[0], content(number, size))
        assert not meshes.losses
        if rendezvous:
            assert [len(threads) for threads in rendezvous.threads.values()] == [1] * 4


def test_a_whole_ring_is_queued_behind_the_compute_while_the_other_direction_goes_on(monkeypatch):
    cards, gate = Cards(monkeypatch), threading.Event()
    with Meshes(2) as meshes:
        meshes.all[0].send([1], "late", {}, [cards.computing(content(1, 2 * RING), gate)])
        until(lambda: cards.copies == wiring.SLOTS)
        meshes.all[1].send([0], "back", {}, [cards.computing(content(2, 2 * RING))])
        assert torch.equal(meshes.get(0).tensors[0], content(2, 2 * RING))
        assert meshes.inboxes[1].empty()
        gate.set()
        assert torch.equal(meshes.get(1).tensors[0], content(1, 2 * RING))
    assert cards.waiters == {"sparsp-finish"}


def test_a_message_without_tensors_asks_nothing_of_the_card(monkeypatch):
    cards = Cards(monkeypatch)
    with Meshes(1) as meshes:
        meshes.all[0].send([wiring.HOST], "failed", {"cause": "x" * 2 * SLOT})
        assert len(meshes.get(wiring.HOST).body["cause"]) == 2 * SLOT
    assert (cards.copies, cards.waiters) == (0, set())


def test_a_copy_that_fails_hangs_up_so_that_nobody_waits_for_it(monkeypatch, caplog):
    cards = Cards(monkeypatch)
    with Meshes(1) as meshes:
        meshes.all[0].send([wiring.HOST], "reply", {}, [cards.computing(content(0, 9), error=RuntimeError("illegal"))])
        until(lambda: {(wiring.HOST, 0, EOFError), (0, 0, RuntimeError)} <= set(meshes.losses))
    assert "illegal" in caplog.text


@pytest.mark.parametrize("carried", [False, True], ids=["rings", "turns"])
def test_a_message_with_no_room_fails_its_receive_and_the_next_is_whole(cards, carried, monkeypatch):
    empty, size = torch.empty, RING + 77

    def scarce(shape, **options):
        if shape == (size,):
            raise torch.OutOfMemoryError("no room")
        return empty(shape, **options)

    monkeypatch.setattr(torch, "empty", scarce)
    with Meshes(2) as meshes:
        if carried:
            Rendezvous(meshes)
        link = Link(torch.device("cpu"), lambda _: meshes.all[1])
        for number, middle in enumerate((10, size, 30)):
            meshes.all[0].send([1], "0/kv", {}, [computed(cards, content(number, n)) for n in (5, middle, 7)])
        for _ in range(3):
            link.mailbox.put(meshes.get(1))
        assert torch.equal(link.receive(0, "kv")[1], content(0, 10))
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            link.receive(0, "kv")
        assert all(map(torch.equal, link.receive(0, "kv"), [content(2, n) for n in (5, 30, 7)]))
        assert not meshes.losses


def test_the_rings_stay_within_their_bound():
    assert max(map(wiring.ring_bytes, range(1, 17))) < 1e9
    assert (wiring.ring_bytes(1), wiring.ring_bytes(2)) == (32 << 20, 272 << 20)


def test_a_closed_mesh_frees_its_rings_without_a_garbage_collection():
    gc.disable()
    try:
        with Meshes(1) as meshes:
            meshes.all[0].send([wiring.HOST], "data", {}, [content(0, 9)])
            meshes.get(wiring.HOST)
        left = [weakref.ref(meshes.all.pop(me)) for me in (0, wiring.HOST)]
        until(lambda: not any(mesh() for mesh in left))
    finally:
        gc.enable()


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
