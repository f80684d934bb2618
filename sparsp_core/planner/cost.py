"""The cost model: seconds and bytes for one layer, one hop between stages and one worker."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsp_core.planner.layout import Layout
from sparsp_core.planner.micro_batches import LayerTimes, MicroBatching, simulate_layer
from sparsp_core.planner.work import INT8_GROUP, Card, Work

# A group should have this many queries in all, or a kernel call leaves much of a card idle.
QUERIES_PER_GROUP = 32000
# It should also have this many pairs of query and key, or launching its work takes longer than doing it. They take
# an RTX 4090 about a millisecond. A dynamic pattern launches several times as much, so it needs more.
PAIRS_PER_GROUP = 3.2e8
_DYNAMIC = 2


def heads_per_group(queries: float, keys: float, density: float = 1.0, dynamic: bool = False) -> int:
    """Returns how many heads to exchange and attend at once. Smaller groups hide more transfer behind compute."""
    pairs = PAIRS_PER_GROUP * (_DYNAMIC if dynamic else 1) / max(1, queries * keys * density)
    return math.ceil(max(QUERIES_PER_GROUP / max(1, queries), pairs))


SPARSE_EFFICIENCY = 0.85  # of the ideal speed-up; benchmarks/attention.py measures it
_ELEMENTWISE_PASSES = 60  # reads and writes of the hidden state in a layer: norms, RoPE, modulation, residuals
_MESSAGE_SECONDS = 3e-4
_KERNEL_SECONDS = 2e-6  # assumed: the least that a queued kernel takes of a card's time
_CALL_BYTES, _PROMPT_BYTES = 600, 16384  # for each token: a model call's input with its output, and its prompt
_MICRO_BATCHES = (2, 4, 8)
_LEAST_TOKENS = 64  # in a micro-batch
_WORTHWHILE = 1.02  # how much faster more micro-batches, or smaller groups, must make a layer
_CPU_JITTER = 0.08  # ranks wait for each other in every layer, and a core's speed wavers


def _compute(work: Work, card: Card, tokens: float, pairs: float) -> tuple[float, float]:
    """Seconds outside self-attention for these tokens, and inside it for these pairs of query and key."""
    net = work.network
    linear = (2 * net.layer_weights * tokens + net.prompt_flops) / card.matmul_flops
    elementwise = _ELEMENTWISE_PASSES * tokens * net.width * net.value_bytes / card.elementwise_bytes
    crossing = 4 * tokens * net.prompt_tokens * net.width / card.attention_flops
    return linear + elementwise + crossing, 4 * pairs * net.width / card.attention_flops


def speed(work: Work, card: Card) -> float:
    """Layers per second on the largest window."""
    tokens = sum(work.most_tokens)
    return 1 / sum(_compute(work, card, tokens, tokens * tokens))


def share_heads(heads: int, loads: Sequence[float]) -> list[range]:
    """Returns each rank's heads, in proportion to its load of tokens. A rank may get none."""
    cuts = [int(heads * sum(loads[:rank]) / sum(loads) + 0.5) for rank in range(len(loads) + 1)]
    return [range(cuts[rank], cuts[rank + 1]) for rank in range(len(loads))]


def _link_bytes_per_value(work: Work) -> float:
    value_bytes = work.network.value_bytes
    return 1 + value_bytes / INT8_GROUP if work.link_precision == "int8" else value_bytes


def _coding(work: Work, card: Card, values: float, messages: int) -> tuple[float, float]:
    """Seconds to pack these values and to unpack them: the bytes and kernels of transport/precision.py."""
    if work.link_precision != "int8":
        return 0.0, 0.0
    size, per_byte, per_kernel = work.network.value_bytes, values / card.elementwise_bytes, messages * _KERNEL_SECONDS
    return (2 * size + 9) * per_byte + 7 * per_kernel, (size + 1) * per_byte + 3 * per_kernel


@dataclass(frozen=True, kw_only=True)
class _Exchange:
    """One rank's seconds in one call of attention. `groups` holds each group's share of the rank's heads."""

    groups: Sequence[float]
    packing: float  # of the inputs, all before the first group is attended
    sending: float
    arriving: float
    attending: float  # with unpacking, and with packing the results
    returning: float = 0.0
    head_start: float = 0.0  # the part of the first group's work that needs nothing from the others

    def overlapped(self) -> float:
        """Seconds if the link moves all inputs and then each result, while the card attends to what has arrived."""
        first_packed = self.groups[0] * self.packing
        arrived, attended, returned = first_packed, self.packing, first_packed + self.sending
        for index, share in enumerate(self.groups):
            arrived += share * self.arriving
            attended = max(attended, arrived - (0 if index else self.head_start)) + share * self.attending
            returned = max(returned, attended) + share * self.returning
        return returned

    def in_turn(self) -> float:
        return self.packing + max(self.sending, self.arriving) + self.attending + self.returning


def _groups(heads: int, size: int) -> list[float]:
    return [min(size, heads - first) / heads for first in range(0, heads, size)] or [1.0]


def layer_seconds(
    work: Work,
    cards: Sequence[Card],
    speeds: Sequence[float],
    exchange: str,
    tokens: int,
    keys: int,
    sparse: bool,
    shared: int = 0,
) -> float:
    """Seconds for one layer on one stage's ranks, which wait for each other. Each has all the `shared` tokens."""
    net, ranks, sparsity = work.network, len(cards), work.sparsity if sparse else None
    density, time_share, traffic, dynamic = 1.0, 1.0, 1.0, False
    if sparsity:
        density, traffic, dynamic = sparsity.density, sparsity.traffic(ranks), sparsity.dynamic
        time_share = sparsity.time_share or density / SPARSE_EFFICIENCY
    routed = exchange == "routed"
    size = heads_per_group(tokens / ranks if routed else tokens, keys, density, dynamic)
    slowest = 0.0
    for card, weight, heads in zip(cards, speeds, share_heads(net.heads, speeds), strict=True):
        share, head_share = weight / sum(speeds), len(heads) / net.heads
        pairs = (share if routed else head_share) * (tokens * keys * time_share + shared * (tokens + keys))
        rest, attention = _compute(work, card, tokens * share + shared, pairs + shared * shared)
        groups = _groups(net.heads if routed else len(heads), size)
        messages = (ranks - 1) * len(groups)
        if routed:  # in rows of the hidden state
            received, sent, results = 2 * keys * (1 - share) * traffic, 2 * keys * share, 0.0
        else:
            there, back = (1 - share) * head_share, share * (1 - head_share)
            received, sent, results = (tokens + 2 * keys) * there, (tokens + 2 * keys) * back, tokens * max(there, back)
        per_row = net.width * _link_bytes_per_value(work) / card.link_bytes
        unpacking = _coding(work, card, received * net.width, messages)[1]
        times = _Exchange(
            groups=groups,
            packing=_coding(work, card, sent * net.width, len(groups) if routed else messages)[0],
            sending=sent * per_row,
            arriving=received * per_row,
            attending=attention + unpacking + sum(_coding(work, card, results * net.width, 0 if routed else messages)),
            returning=results * per_row,
            head_start=attention * share * groups[0] if routed and sparsity else 0.0,
        )
        if ranks == 1:
            seconds = attention
        elif card.copies_compete:
            seconds = times.in_turn() + 2 * ranks * len(groups) * _MESSAGE_SECONDS + _CPU_JITTER * (rest + attention)
        else:
            seconds = times.overlapped() + 2 * _MESSAGE_SECONDS
        slowest = max(slowest, rest + seconds)
    return slowest


def _times(work: Work, card: Card, share: float, head_share: float, tokens: int, shared: int, count: int) -> LayerTimes:
    """A rank's times in a dense layer that is exchanged by heads, in `count` micro-batches."""
    net = work.network
    rest, attention = _compute(work, card, tokens * share + shared * count, head_share * (tokens + shared) ** 2)
    # Each micro-batch has the weights read and cast, the prompt projected, and every kernel launched once more.
    again = 3 * max(net.layer_bytes) / card.elementwise_bytes + net.prompt_flops / card.matmul_flops + _MESSAGE_SECONDS
    values = max((1 - share) * head_share, share * (1 - head_share)) * tokens * net.width
    moving, coding = values * _link_bytes_per_value(work) / card.link_bytes, sum(_coding(work, card, values, count))
    rest += (count - 1) * again + 3 * coding
    return LayerTimes(rest=rest, attention=attention + coding, inputs=3 * moving, outputs=moving or 1e-12)


def micro_batched_seconds(
    work: Work, cards: Sequence[Card], speeds: Sequence[float], batching: MicroBatching, tokens: int, shared: int
) -> float:
    """Seconds for one dense layer on one stage's ranks, in several micro-batches."""
    net, slowest = work.network, 0.0
    size = batching.heads or heads_per_group(tokens, tokens)
    for card, weight, heads in zip(cards, speeds, share_heads(net.heads, speeds), strict=True):
        times = _times(work, card, weight / sum(speeds), len(heads) / net.heads, tokens, shared, batching.count)
        groups = tuple(_groups(len(heads), size))
        idle = max(1.0, QUERIES_PER_GROUP / 2 / (size * tokens)) if card.upload_bytes else 1.0  # of a card's cores
        times = replace(times, attention=idle * times.attention + len(groups) * _MESSAGE_SECONDS / 3)
        jitter = 0.0 if card.upload_bytes else _CPU_JITTER / 2 * (times.rest + times.attention)
        slowest = max(slowest, simulate_layer(times, batching, groups, _MESSAGE_SECONDS) + jitter)
    return slowest


def best_micro_batching(
    work: Work, cards: Sequence[Card], speeds: Sequence[float], to_beat: float
) -> MicroBatching | None:
    """The fewest micro-batches that make a dense layer about as fast as any number does, if they beat that time."""
    (tokens, shared), ranks, best = work.most_tokens, len(cards), None
    if ranks == 1 or all(card.copies_compete for card in cards):
        return None
    narrowest, heads = min(cards, key=lambda card: card.link_bytes), work.network.heads // ranks
    usual = heads_per_group(tokens, tokens)
    sizes = dict.fromkeys(size if size < usual else 0 for size in (usual, -(-heads // 4) or 1, -(-heads // 8) or 1))
    for count in (count for count in _MICRO_BATCHES if tokens >= count * ranks * _LEAST_TOKENS):
        times = _times(work, narrowest, 1 / ranks, 1 / ranks, tokens, shared, count)
        for batching in (times.order(count, size) for size in sizes):
            if (
                _WORTHWHILE * (seconds := micro_batched_seconds(work, cards, speeds, batching, tokens, shared))
                < to_beat
            ):
                best, to_beat = batching, seconds
    return best


def _entry_seconds(work: Work, cards: Sequence[Card], tokens: int) -> float:
    """Seconds for what each worker does once in a model call: embeddings, and for the last stage the head."""
    net = work.network
    return _MESSAGE_SECONDS + max(
        net.entry_flops / card.matmul_flops + 8 * tokens * net.width * net.value_bytes / card.elementwise_bytes
        for card in cards
    )


def _hop_seconds(work: Work, cards: Sequence[Card], tokens: int) -> float:
    values = tokens / len(cards) * work.network.width
    moved = values * _link_bytes_per_value(work)
    return _MESSAGE_SECONDS + max(moved / card.link_bytes + sum(_coding(work, card, values, 1)) for card in cards)


def as_ranks(cards: Sequence[Card]) -> tuple[list[Card], float]:
    """Returns a stage's cards, slowed to their share of each machine's network link, and the latency between them."""
    counts = Counter(card.machine for card in cards)
    if len(counts) == 1:
        return list(cards), 0.0
    routes = [[card.routes[other] for other in counts if other != card.machine] for card in cards]
    rates = [min(route.bytes for route in own) / counts[card.machine] for card, own in zip(cards, routes, strict=True)]
    slowed = [
        replace(card, link_bytes=rate, copies_compete=False) if rate < card.link_bytes else card
        for card, rate in zip(cards, rates, strict=True)
    ]
    return slowed, max(route.latency for own in routes for route in own)


def network_seconds(work: Work, cards: Sequence[Card], layout: Layout, model_calls: int, tokens: int) -> list[float]:
    """Seconds that the network adds to each stage's hop while all lanes work. The last hop is to and from ComfyUI."""
    lanes = layout.lanes_for(model_calls)
    hidden = tokens / lanes[0].ranks * work.network.width * _link_bytes_per_value(work)
    model_call = tokens * _CALL_BYTES + work.network.prompt_tokens * _PROMPT_BYTES
    times = []
    for stage in range(layout.stages - 1):
        pairs = [pair for lane in lanes for pair in zip(lane.workers[stage], lane.workers[stage + 1], strict=True)]
        far = [(cards[a], cards[b].machine) for a, b in pairs if cards[a].machine != cards[b].machine]
        leaving = Counter(card.machine for card, _ in far)
        each = (leaving[card.machine] * hidden / card.routes[to].bytes + card.routes[to].latency for card, to in far)
        times.append(max(each, default=0.0))
    by_lane = [{cards[w].machine: cards[w].routes[""] for w in lane.members if cards[w].machine} for lane in lanes]
    return [
        *times,
        sum(model_call / route.bytes + 2 * route.latency for routes in by_lane for route in routes.values()),
    ]


def stage_seconds(
    work: Work, cards: Sequence[Card], layout: Layout, tokens: int, keys: int, sparse: bool, shared: int
) -> list[tuple[float, float]]:
    """For each stage, the seconds of one model call and of the hop that follows it."""
    times = []
    for stage, workers in enumerate(layout.workers):
        (own, latency), layers = as_ranks([cards[worker] for worker in workers]), layout.layers(stage)
        thin = sum(layer >= work.sparsity.dense_layers for layer in layers) if sparse and work.sparsity else 0
        seconds = _entry_seconds(work, own, tokens + shared) + 4 * latency * len(layers)
        if layout.micro_batching.count > 1 and len(own) > 1 and not sparse:
            seconds += len(layers) * micro_batched_seconds(
                work, own, layout.speeds, layout.micro_batching, tokens, shared
            )
        else:
            for count, way, masked in (
                (thin, layout.exchange, True),
                (len(layers) - thin, layout.dense_exchange, False),
            ):
                seconds += count * layer_seconds(work, own, layout.speeds, way, tokens, keys, masked, shared)
        times.append((seconds, _hop_seconds(work, own, tokens + shared * len(own)) * (stage + 1 < layout.stages)))
    return times


def traffic_bytes(work: Work, layout: Layout) -> tuple[float, float]:
    """Bytes received in the whole job: for attention between ranks, and between stages."""
    net, sparsity = work.network, work.sparsity
    tokens = sum(work.tokens(window)[0] for window in range(len(work.plan.windows)))
    hidden = tokens * net.width * _link_bytes_per_value(work)

    def copies(exchange: str, ranks: int, share: float) -> float:
        return 2 * (ranks - 1) * share if exchange == "routed" else 4 * (ranks - 1) / ranks

    total, layers = 0.0, len(net.layer_bytes)
    for call, model_calls in enumerate(work.model_calls):
        ranks = layout.lanes_for(model_calls)[0].ranks
        thin = max(0, layers - sparsity.dense_layers) if sparsity and call >= sparsity.dense_calls else 0
        total += model_calls * (layers - thin) * copies(layout.dense_exchange, ranks, 1)
        total += model_calls * thin * copies(layout.exchange, ranks, sparsity.traffic(ranks) if sparsity else 1)
    return hidden * total, hidden * sum(work.model_calls) * (layout.stages - 1)
