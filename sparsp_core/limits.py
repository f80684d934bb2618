"""Generous bounds on what a workflow may ask for, checked before anything is allocated."""

import math
from collections.abc import Sequence

from sparsp_core.errors import InputError

WORKERS = 16  # on one machine
MACHINES = 8  # beside ComfyUI's own
LATENTS = 20_000  # 83 minutes of Wan video
LATENT_BYTES = 32 << 30
WINDOW_TOKENS = 1_000_000
BATCH = 64
SHOTS = 200
STEPS = 1_000
NODES = 1_000  # in a workflow that is converted
VIDEOS = 10_000  # in a batch of rows
TABLE_BYTES = 32 << 20
IDLE_MINUTES = 7 * 24 * 60
SIDE_PIXELS = 8_192


def at_most(what: str, value: float, limit: float, fix: str) -> None:
    if not value <= limit:
        raise InputError(f"{what} is {value:,}, over the limit of {limit:,}. {fix}")


def check_latent(shape: Sequence[int], pixels_per_cell: int) -> None:
    batch, _, latents, *cells = shape
    at_most("The batch size", batch, BATCH, "Use a smaller batch.")
    at_most("The length in latents", latents, LATENTS, "Make a shorter video.")
    at_most("The longer side in pixels", max(cells) * pixels_per_cell, SIDE_PIXELS, "Use a smaller size.")
    at_most("The latent's size in bytes", 4 * math.prod(shape), LATENT_BYTES, "Use a smaller size, length or batch.")
