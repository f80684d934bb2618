"""What crosses the network between two machines' workers."""

import queue
import secrets
from types import SimpleNamespace

import pytest
import torch

from sparsp_core.transport import crossing
from sparsp_core.transport.message import Message, ProtocolError, as_bytes
from sparsp_core.transport.sealing import Sealer

KEY = secrets.token_bytes(32)
PIECE = torch.arange(200, dtype=torch.uint8)


class Wire:
    """Stands for a gloo group, and keeps all that it carried."""

    def __init__(self):
        self.carried, self._waiting = [], queue.SimpleQueue()

    def rank(self):
        return 0

    def send(self, tensors, *_):
        self.carried.append(tensors[0].numpy().tobytes())
        self._waiting.put(tensors[0])
        return SimpleNamespace(wait=lambda _: None)

    def recv(self, tensors, *_):
        return SimpleNamespace(wait=lambda _: tensors[0].copy_(self._waiting.get(timeout=30)))


def test_tensors_arrive_whole_and_nothing_of_them_is_on_the_wire():
    wire, arrived, cpu = Wire(), queue.SimpleQueue(), torch.device("cpu")
    sender, reader = (crossing._Crossing(wire, KEY, *ends, cpu, arrived.put) for ends in ((0, 1), (1, 0)))
    tensors = [torch.randn(3, 2**19), torch.zeros(0), torch.ones(999, dtype=torch.bfloat16)]
    for _ in range(2):
        sender.send(tensors, lambda: None)
        reader.receive(Message(0, "hidden"), [(str(t.dtype), t.shape) for t in tensors], arrived.put)
        assert all(map(torch.equal, arrived.get(timeout=30).tensors, tensors))
    assert len(set(wire.carried)) == len(wire.carried) == 14
    assert not [t for t in tensors[::2] if as_bytes(t)[:16].numpy().tobytes() in b"".join(wire.carried)]


@pytest.mark.parametrize(
    "fault", ["changed", "repeated", "skipped", "reflected", "of another worker", "of another pool"]
)
def test_a_wrong_message_is_refused(fault):
    sealer, opener, opened = Sealer(KEY, 0, 1), Sealer(KEY, 0, 1), torch.empty_like(PIECE)
    opener.open(first := sealer.seal(PIECE), opened)
    assert torch.equal(opened, PIECE)

    def second_of(other):
        return [other.seal(PIECE) for _ in range(2)][1]

    wrong = {
        "changed": lambda: sealer.seal(PIECE) ^ torch.eye(216, dtype=torch.uint8)[7],
        "repeated": lambda: first,
        "skipped": lambda: second_of(sealer),
        "reflected": lambda: second_of(Sealer(KEY, 1, 0)),
        "of another worker": lambda: second_of(Sealer(KEY, 2, 1)),
        "of another pool": lambda: second_of(Sealer(secrets.token_bytes(32), 0, 1)),
    }[fault]()
    with pytest.raises(ProtocolError, match="changed, repeated or forged"):
        opener.open(wrong, opened)
