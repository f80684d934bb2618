"""Emulated cards: CPU workers with a hard limit on their live tensors, and a slow link to RAM.

Everything is 400 times smaller than on a card: Wan 14B is 20 times narrower, and a clip has a fortieth of its tokens
in values of twice the size. The workers read their cards from a file, so a warm pool can be given other ones.
"""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

VARIABLE = "SPARSP_EMULATED_CARDS"  # the file's path
SERVICE = "benchmarks.emulation.service:EmulatedService"
GIGABYTE = (1 << 30) // 400


@dataclass(frozen=True)
class Card:
    """`unseen` gigabytes are taken by something that no measurement shows. Running out raises as `error` does."""

    gigabytes: float
    upload_bytes: float = 1e12
    unseen: float = 0.0
    error: str = "OutOfMemoryError"


def describe(path: Path, cards: Sequence[Card]) -> None:
    path.write_text(json.dumps([dataclasses.asdict(card) for card in cards]))


def apart(devices: Sequence[Any]) -> tuple[Any, ...]:
    """CPU workers that share no memory. The first is on ComfyUI's own device."""
    return tuple(dataclasses.replace(device, uuid=f"emulated-{n}" if n else "") for n, device in enumerate(devices))
