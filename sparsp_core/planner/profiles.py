"""Networks, cards and slots as plain numbers, for planning with no weights and no hardware."""

import dataclasses
import math
from collections.abc import Sequence

from sparsp_core import limits
from sparsp_core.errors import InputError
from sparsp_core.planner.blocks import BlockSettings
from sparsp_core.planner.windows import plan_windows
from sparsp_core.planner.work import Card, ExtraTokens, Network, Work

_PROMPT_TOKENS = 512
SAGE_GAIN = 2.2  # assumed: how many times as fast attention is with SageAttention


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


def _ltx_2() -> Network:
    """Each layer also has the sound's own, and attention both ways between the two."""
    picture, sound = network(4096, 32, 16384, 48, 1), network(2048, 32, 8192, 48, 1)
    between = 4 * 4096 * 2048
    size = picture.layer_bytes[0] + sound.layer_bytes[0] + between + 4 * 2048**2
    return dataclasses.replace(picture, layer_weights=picture.layer_weights + between, layer_bytes=(size,) * 48)


def _minimax_h3() -> Network:
    """Attention is wider than the hidden state, the feed-forward network is gated, and text is among the tokens."""
    weights = 4 * 5376 * 7168 + 3 * 5376 * 14336
    return Network(
        width=7168, heads=56, layer_weights=weights, layer_bytes=(weights,) * 50, other_bytes=4 * weights, value_bytes=2
    )


@dataclasses.dataclass(frozen=True)
class ModelProfile:
    """A released model, with the weights of the file that most people use."""

    adapter: str  # its adapter's key in ADAPTERS
    network: Network
    pixels_per_token: int = 16
    frames_per_latent: float = 4
    first_frames: float = 1  # that the first latent stands for
    trained_latents: int = 21
    chain: tuple[int, int] | None = None  # the latents of a window and of its context, if long videos are chained
    further_tokens: int = 0  # of text and sound, which join the video's
    experts: int = 1
    can_cache: bool = True

    def work(self, size: Sequence[int], frames: int, steps: int, cfg: float, blocks: BlockSettings) -> Work:
        """A job with dense attention."""
        latents = max(1, math.ceil(round((frames - self.first_frames) / self.frames_per_latent, 6)) + 1)
        columns, rows = (math.ceil(side / self.pixels_per_token) for side in size)
        if min(frames, steps, *size) < 1:
            raise InputError("--size, --frames and --steps must be 1 or more.")
        limits.check_latent((1, 1, latents, rows, columns), self.pixels_per_token)
        limits.at_most("--steps", steps, limits.STEPS, "Use fewer.")
        trained = self.trained_latents
        if self.chain and latents > trained:
            mode = "chain" if blocks.context_mode == "auto" else blocks.context_mode
            trained, blocks = (
                self.chain[0],
                dataclasses.replace(blocks, context_mode=mode, context_latents=self.chain[1]),
            )
        settings = blocks.resolve(latents=latents, trained=trained, from_image=False, can_cache=self.can_cache)
        return Work(
            network=self.network,
            plan=(plan := plan_windows(settings, latents)),
            area=rows * columns,
            model_calls=(1 if cfg == 1 else 2,) * steps,
            switch=steps // 2 if self.experts == 2 and steps > 1 else None,
            extra=(ExtraTokens(self.further_tokens),) * len(plan.windows) if self.further_tokens else (),
        )


_WAN_14B = network(5120, 40, 13824, 40, 1)
MODELS = {
    "wan-1.3b": ModelProfile("WAN21", network(1536, 12, 8960, 30, 2)),
    "wan-14b": ModelProfile("WAN21", _WAN_14B),
    "wan-a14b": ModelProfile("WAN21", _WAN_14B, experts=2),
    "wan-5b": ModelProfile("WAN22", network(3072, 24, 14336, 30, 2), 32, trained_latents=31),
    "ltx-2b": ModelProfile("LTXV", network(2048, 32, 8192, 28, 2), 32, 8, trained_latents=16, can_cache=False),
    "ltx-2": ModelProfile("LTXAV", _ltx_2(), 32, 8, trained_latents=16, can_cache=False),
    "h3": ModelProfile(
        "MiniMaxH3", _minimax_h3(), 32, 17 / 5, 1.6, 107, chain=(72, 7), further_tokens=1000, can_cache=False
    ),
}

# Calibrated in docs/figures.md. The other cards are scaled from it by their makers' peak figures.
_RTX_4090 = Card(
    name="4090",
    matmul_flops=183e12,
    attention_flops=183e12,
    elementwise_bytes=900e9,
    link_bytes=3.2e9,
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
        _like_4090("5060ti", 47.4, 448, 16),
        _like_4090("5090", 209.5, 1792, 32),
    )
}


_SLOT_BYTES = {4: 2.8e9, 8: 5.3e9, 16: 11e9, 32: 22e9}  # from one card to another, by lanes of PCIe 3
_UPLOAD_GAIN = 6.5 / 5.3  # a plain copy from pinned RAM is this much faster


def in_slot(card: Card, generation: int, lanes: int) -> Card:
    """The card in a PCIe slot."""
    width = lanes * 2 ** (generation - 3)
    rate = _SLOT_BYTES.get(width, 0.7e9 * width)
    return dataclasses.replace(card, link_bytes=rate, upload_bytes=min(card.upload_bytes, _UPLOAD_GAIN * rate))


def with_sage(card: Card) -> Card:
    return dataclasses.replace(card, attention_flops=SAGE_GAIN * card.attention_flops)
