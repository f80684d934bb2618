"""Tells whether the link between a machine's cards is what limits them, and what would help."""

import dataclasses
from collections.abc import Sequence

from sparsp_core.planner import planner, profiles
from sparsp_core.planner.blocks import BlockSettings
from sparsp_core.planner.work import Card

_WORTH_TELLING = 1.1  # how much faster a wide slot must make the job


def _seconds(cards: Sequence[Card], link_precision: str = "exact") -> float:
    """For the job that needs the link most: a short clip with no guidance and with Sage. Memory is left aside."""
    work = profiles.MODELS["h3"].work((832, 480), 124, 4, 1, BlockSettings())
    tuned = [dataclasses.replace(profiles.with_sage(card), memory=1 << 40) for card in cards]
    constraints = planner.Constraints(may_drop_cards=True, by_heads=True)
    return planner.choose(dataclasses.replace(work, link_precision=link_precision), tuned, constraints).seconds


def advice(cards: Sequence[Card]) -> list[str]:
    """Lines for the Doctor, or none if wider slots would gain little."""
    wide = profiles.in_slot(cards[0], 4, 16).link_bytes
    widened = [dataclasses.replace(card, link_bytes=max(card.link_bytes, wide)) for card in cards]
    now, at_best = _seconds(cards), _seconds(widened)
    if now < _WORTH_TELLING * at_best:
        return []
    in_int8 = _seconds(cards, "int8")
    alone, narrowest = min(_seconds([card]) for card in cards), min(cards, key=lambda card: card.link_bytes)
    return [
        f"The link limits short clips: {narrowest.name} moves {narrowest.link_bytes / 1e9:.1f} GB/s. Predicted for 5 s "
        f"of MiniMax H3 at 480p with Sage, these cards are {alone / now:.1f} times as fast as the best of them alone.",
        f"They would be {alone / at_best:.1f} times as fast in PCIe 4 x16 slots, and {alone / in_int8:.1f} "
        "times with link_precision int8 on SparSP Pool. A riser or a chipset slot is often x4 or less. Guidance on "
        "two cards, and long videos in blend mode, hardly use the link.",
    ]
