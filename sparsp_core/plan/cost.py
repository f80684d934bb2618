"""The cost model: seconds and bytes for one layer, one hop between stages and one worker."""

import math
from collections.abc import Sequence

from sparsp_core.plan.layout import Layout
from sparsp_core.plan.work import Card, Work

# A group of heads should have this many queries in all, or a kernel call leaves much of a card idle.
QUERIES_PER_GROUP = 32768
SPARSE_EFFICIENCY = 0.85  # of the ideal speed-up; benchmarks/attention.py measures it
_ELEMENTWISE_PASSES = 60  # reads and writes of the hidden state in a layer: norms, RoPE, modulation, residuals
_MESSAGE_SECONDS = 3e-4
_CPU_JITTER = 0.08  # ranks wait for each other in every layer, and a core's speed wavers


def _compute(work: Work, card: Card, tokens: float, pairs: float) -> tuple[float, float]:
    """Seconds outside self-attention for these tokens, and inside it for these pairs of query and key."""
    net = work.network
    linear = (2 * net.layer_weights * tokens + net.prompt_flops) / card.matmul_flops
    elementwise = _ELEMENTWISE_PASSES * tokens * net.width * net.value_bytes / card.elementwise_bytes
    crossing = 4 * tokens * net.prompt_tokens * net.width / card.attention_flops
    return linear + elementwise + crossing, 4 * pairs * net.width / card.attention_flops


def speed(work: Work, card: Card) -> float:
    """Layers per second on the longest window."""
    tokens = work.longest * work.area
    return 1 / sum(_compute(work, card, tokens, tokens * tokens))


def share_heads(heads: int, loads: Sequence[float]) -> list[range]:
    """Heads for each rank, in proportion to its load of tokens. A rank may get none."""
    cuts = [int(heads * sum(loads[:rank]) / sum(loads) + 0.5) for rank in range(len(loads) + 1)]
    return [range(cuts[rank], cuts[rank + 1]) for rank in range(len(loads))]


def layer_seconds(
    work: Work, cards: Sequence[Card], speeds: Sequence[float], exchange: str, tokens: int, keys: int, sparse: bool
) -> float:
    """One layer on one stage's ranks, which wait for each other."""
    net, ranks = work.network, len(cards)
    density, traffic = 1.0, 1.0
    if sparse and work.sparsity:
        density, traffic = work.sparsity.density / SPARSE_EFFICIENCY, work.sparsity.traffic(ranks)
    row = net.width * net.value_bytes
    slowest = 0.0
    for card, weight, heads in zip(cards, speeds, share_heads(net.heads, speeds), strict=True):
        share, head_share = weight / sum(speeds), len(heads) / net.heads
        attended = share if exchange == "routed" else head_share
        rest, attention = _compute(work, card, tokens * share, attended * tokens * keys * density)
        if exchange == "routed":
            received, sent = 2 * keys * (1 - share) * traffic * row, 2 * keys * share * row
            groups = math.ceil(net.heads / math.ceil(QUERIES_PER_GROUP * ranks / tokens))
            head_start = attention * share / groups if sparse else 0.0
        else:
            there, back = (1 - share) * head_share * row, share * (1 - head_share) * row
            received, sent = (tokens + 2 * keys) * there + tokens * back, (tokens + 2 * keys) * back + tokens * there
            groups = max(1, math.ceil(len(heads) / math.ceil(QUERIES_PER_GROUP / tokens)))
            head_start = 0.0
        moving = max(received, sent) / card.link_bytes
        if ranks == 1:
            seconds = attention
        elif card.copies_compete:
            seconds = attention + moving + 2 * ranks * groups * _MESSAGE_SECONDS + _CPU_JITTER * (rest + attention)
        else:
            uncovered = max(0.0, min(attention, moving) / groups - head_start)
            seconds = max(attention, moving) + uncovered + 2 * _MESSAGE_SECONDS
        slowest = max(slowest, rest + seconds)
    return slowest


def _entry_seconds(work: Work, cards: Sequence[Card], tokens: int) -> float:
    """What each worker does once for a job: embeddings, and for the last stage the head."""
    net = work.network
    return _MESSAGE_SECONDS + max(
        net.entry_flops / card.matmul_flops + 8 * tokens * net.width * net.value_bytes / card.elementwise_bytes
        for card in cards
    )


def _hop_seconds(work: Work, cards: Sequence[Card], tokens: int) -> float:
    moved = tokens / len(cards) * work.network.width * work.network.value_bytes
    return _MESSAGE_SECONDS + moved / min(card.link_bytes for card in cards)


def stage_seconds(
    work: Work, cards: Sequence[Card], layout: Layout, tokens: int, keys: int, sparse: bool
) -> list[tuple[float, float]]:
    """For each stage, the time of one job and of the hop that follows it."""
    times = []
    for stage, workers in enumerate(layout.workers):
        own, layers = [cards[worker] for worker in workers], layout.layers(stage)
        thin = sum(layer >= work.sparsity.dense_layers for layer in layers) if sparse and work.sparsity else 0
        seconds = _entry_seconds(work, own, tokens)
        for count, way, masked in ((thin, layout.exchange, True), (len(layers) - thin, layout.dense_exchange, False)):
            seconds += count * layer_seconds(work, own, layout.speeds, way, tokens, keys, masked)
        times.append((seconds, _hop_seconds(work, own, tokens) * (stage + 1 < layout.stages)))
    return times


def traffic_bytes(work: Work, layout: Layout) -> tuple[float, float]:
    """Bytes received in the whole job: for attention between ranks, and between stages."""
    net, sparsity = work.network, work.sparsity
    hidden = sum(len(window.latents) for window in work.plan.windows) * work.area * net.width * net.value_bytes

    def copies(exchange: str, ranks: int, share: float) -> float:
        return 2 * (ranks - 1) * share if exchange == "routed" else 4 * (ranks - 1) / ranks

    total, layers = 0.0, len(net.layer_bytes)
    for call, jobs in enumerate(work.jobs):
        ranks = layout.lanes_for(jobs)[0].ranks
        thin = max(0, layers - sparsity.dense_layers) if sparsity and call >= sparsity.dense_calls else 0
        total += jobs * (layers - thin) * copies(layout.dense_exchange, ranks, 1)
        total += jobs * thin * copies(layout.exchange, ranks, sparsity.traffic(ranks) if sparsity else 1)
    return hidden * total, hidden * sum(work.jobs) * (layout.stages - 1)
