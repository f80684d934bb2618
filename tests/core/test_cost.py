"""The cost model against the real exchanges, run on tensors without content and on a pretended clock."""

import collections
import dataclasses

import pytest
import torch

from sparsp_core.attention.exchanges.call import Call
from sparsp_core.attention.exchanges.routed import routed
from sparsp_core.attention.exchanges.ulysses import ulysses
from sparsp_core.attention.patterns import Pattern
from sparsp_core.attention.routing import Routing
from sparsp_core.attention.tiles import Grid
from sparsp_core.planner import cost, profiles
from sparsp_core.planner.layout import Layout
from sparsp_core.planner.windows import whole_clip
from sparsp_core.planner.work import Sparsity, Work
from sparsp_core.transport import precision
from testkit.attention_service import even_spread

GRID, HEADS = Grid(16, 32, 64), 40  # it divides evenly, so every rank does the same at the same time
CARD = dataclasses.replace(profiles.CARDS["4090"], elementwise_bytes=float("inf"))
NETWORK = dataclasses.replace(
    profiles.network(128 * HEADS, HEADS, 0, 1, 2), layer_weights=0, prompt_tokens=0, prompt_flops=0
)
WORK = Work(network=NETWORK, plan=whole_clip(GRID.latents), area=GRID.area, model_calls=(1,))


class Mirror:
    """One rank's card and link. What it gets from a peer is like what it sent there, and comes no sooner."""

    def __init__(self, link_bytes, link_precision):
        self.card = self.link = self.received = 0
        self.link_bytes, self.int8 = link_bytes, link_precision == "int8"
        self.coming = collections.defaultdict(collections.deque)

    def send(self, ranks, tag, tensors):
        size = sum(part.nbytes for part in (precision.pack(tensors)[1] if self.int8 else tensors))
        for rank in ranks:
            self.link = max(self.link, self.card) + size / self.link_bytes
            self.received += size
            self.coming[rank, tag].append((self.link, tensors))

    def receive(self, rank, tag):
        arrival, tensors = self.coming[rank, tag].popleft()
        self.card = max(self.card, arrival)
        return tensors

    def dense(self, q, k, v, bias):
        self.card += 4 * q.numel() * k.shape[1] / CARD.attention_flops
        return q


@pytest.mark.parametrize("link_precision", ["exact", "int8"])
@pytest.mark.parametrize("link_bytes", [1e9, 5.3e9, 25e9])
@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("exchange", [routed, ulysses])
def test_a_layers_time_and_bytes_are_those_of_the_real_exchange(
    monkeypatch, exchange, ranks, link_bytes, link_precision
):
    monkeypatch.setattr(cost, "_MESSAGE_SECONDS", 0)
    monkeypatch.setattr(cost, "_KERNEL_SECONDS", 0)
    mirror, routing = (
        Mirror(link_bytes, link_precision),
        Routing(even_spread(GRID, Pattern(), ranks), 0, torch.device("meta")),
    )
    qkv = torch.empty(3, HEADS, GRID.tokens // ranks, 128, dtype=torch.float16, device="meta")
    exchange(Call(*qkv, routing, mirror, mirror.dense, None))
    work, name = dataclasses.replace(WORK, link_precision=link_precision), exchange.__name__
    cards = [dataclasses.replace(CARD, link_bytes=link_bytes)] * ranks
    assert cost.layer_seconds(work, cards, [1] * ranks, name, GRID.tokens, GRID.tokens, False) == pytest.approx(
        mirror.card
    )
    layout = Layout(
        workers=(tuple(range(ranks)),), cuts=(0, 1), speeds=(1,) * ranks, exchange=name, dense_exchange=name
    )
    assert cost.traffic_bytes(work, layout) == pytest.approx((ranks * mirror.received, 0))


def seconds(work, cards, sparse=False):
    return cost.layer_seconds(work, cards, [1] * len(cards), "ulysses", GRID.tokens, GRID.tokens, sparse)


def test_eight_bits_cost_time_where_the_link_is_not_the_bound():
    cards, packed = (
        [dataclasses.replace(profiles.CARDS["4090"], link_bytes=1e12)] * 8,
        dataclasses.replace(WORK, link_precision="int8"),
    )
    assert seconds(packed, cards) > 1.05 * seconds(WORK, cards)
    assert seconds(packed, cards[:1]) == seconds(WORK, cards[:1])


def test_a_measured_pattern_is_priced_by_its_time_and_not_by_its_density():
    sparsity = Sparsity(density=0.1, traffic=lambda _: 1.0, dense_calls=0, dense_layers=0, time_share=0.9)
    assert seconds(dataclasses.replace(WORK, sparsity=sparsity), [CARD], True) == pytest.approx(
        0.9 * seconds(WORK, [CARD])
    )
