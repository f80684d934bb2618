"""Generous bounds on what a workflow may ask for, checked before anything is allocated."""

from sparsp_core.errors import InputError

WORKERS = 16
LATENTS = 20_000  # 83 minutes of Wan video
LATENT_BYTES = 32 << 30
WINDOW_TOKENS = 1_000_000
BATCH = 64
STEPS = 1_000
SIDE_PIXELS = 8_192


def at_most(what: str, value: float, limit: float, fix: str) -> None:
    if not value <= limit:
        raise InputError(f"{what} is {value:,}, over the limit of {limit:,}. {fix}")
