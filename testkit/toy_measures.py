"""Reads colour and motion from the toy's latents, whose code is fixed (scripts/toy/clips.py)."""

import math
from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor

from testkit.toy_clips import PIXELS_PER_FRAME, SIZE

_ENDS = 12  # latents that stand for a video's beginning and its end


def track(latents: Tensor) -> tuple[Tensor, Tensor]:
    """From normalised latents: the background's and the shape's colours [videos, latents, 6], and steps in pixels."""
    pixels = (rearrange(latents[:, :12], "n (c a b) t h w -> n t c (h a) (w b)", a=2, b=2) / 2.5 - 0.55 + 1) / 2
    background = pixels.flatten(3).median(3).values
    mass = ((pixels - background[..., None, None]).abs().amax(2) - 0.2).clamp(min=1e-4)
    shape = (pixels * mass[:, :, None] ** 4).sum((3, 4)) / (mass**4).sum((2, 3))[..., None]
    wave = torch.exp(2j * math.pi * torch.arange(mass.shape[-1]) / mass.shape[-1])  # positions wrap round
    where = torch.stack([(mass.sum(axis) * wave).sum(2) for axis in (2, 3)], 2)
    return torch.cat([background, shape], 2), (where[:, 1:] * where[:, :-1].conj()).angle() * SIZE / (2 * math.pi)


def measures(
    latents: Tensor, borders: Sequence[int], direction: Sequence[int], start: Tensor | None = None
) -> dict[str, Tensor]:
    """One value for each video. A border is a latent that starts a block or follows a window's end."""
    colours, steps = track(latents)
    at_border = torch.isin(torch.arange(1, latents.shape[2]), torch.tensor(borders))
    jumps = colours.diff(dim=1).abs().mean(2)
    slips = (steps - 4 * PIXELS_PER_FRAME * torch.tensor(direction)).norm(dim=2)
    found = {
        "colour jump, border": jumps[:, at_border].mean(1),
        "colour jump, inside": jumps[:, ~at_border].mean(1),
        "motion jump, border": slips[:, at_border].mean(1),
        "motion jump, inside": slips[:, ~at_border].mean(1),
        "colour drift": (colours[:, :_ENDS].mean(1) - colours[:, -_ENDS:].mean(1)).abs().mean(1),
        "direction drift": (steps[:, :_ENDS].mean(1) - steps[:, -_ENDS:].mean(1)).norm(dim=1),
    }
    if start is not None:
        away = (colours - track(start)[0][:, :1]).abs().mean(2)
        found |= {f"from the image, third {i + 1}": part.mean(1) for i, part in enumerate(away.tensor_split(3, 1))}
    return found
