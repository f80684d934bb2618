"""Networks and cards as plain numbers, for planning with no weights and no hardware."""

import dataclasses

from sparsp_core.planner.work import Card, Network

_PROMPT_TOKENS = 512


def network(width: int, heads: int, feed_forward: int, layers: int, weight_bytes: float) -> Network:
    """Describes a transformer whose layers have self-attention, cross-attention to text and a feed-forward network."""
    weights = 6 * width**2 + 2 * width * feed_forward
    return Network(
        width=width,
        heads=heads,
        layer_weights=weights,
        layer_bytes=(int((weights + 2 * width**2) * weight_bytes),) * layers,
        other_bytes=int(9 * width**2 * weight_bytes),
        value_bytes=2,
        prompt_tokens=_PROMPT_TOKENS,
        prompt_flops=4 * _PROMPT_TOKENS * width**2,
        entry_flops=2 * _PROMPT_TOKENS * width * (width + 4096),
    )


# Calibrated in docs/figures.md. The other cards are scaled from it by their makers' peak figures.
_RTX_4090 = Card(
    name="4090",
    matmul_flops=183e12,
    attention_flops=183e12,
    elementwise_bytes=900e9,
    link_bytes=5.3e9,
    memory=23 << 30,
    upload_bytes=25e9,
    overhead=1 << 30,
)


def _like_4090(name: str, teraflops: float, gigabytes_per_second: float, gigabytes: int) -> Card:
    return dataclasses.replace(
        _RTX_4090,
        name=name,
        matmul_flops=_RTX_4090.matmul_flops * teraflops / 165,
        attention_flops=_RTX_4090.attention_flops * teraflops / 165,
        elementwise_bytes=_RTX_4090.elementwise_bytes * gigabytes_per_second / 1008,
        memory=(gigabytes - 1) << 30,
    )


CARDS = {
    card.name: card
    for card in (
        _like_4090("3060", 25.5, 360, 12),
        _like_4090("3090", 71, 936, 24),
        _like_4090("4060ti", 44, 288, 16),
        _like_4090("4080", 97.5, 717, 16),
        _RTX_4090,
        _like_4090("5090", 209.5, 1792, 32),
    )
}
