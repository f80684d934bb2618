"""Colour matching in latents: of each block to its scene's beginning, and of a redone range to what surrounds it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_END = 4  # latents by which a block's end is judged
_FADE = 8  # latents over which a redone range goes from the colours around it to its own
_NEW_SCENE = 0.3  # a block that differs by this share of the latents' spread has changed on purpose


def _moments(latents: Tensor) -> Tensor:
    """Each channel's deviation and mean, as [2, batch, channels, 1, 1, 1]."""
    return torch.stack(torch.std_mean(latents, (2, 3, 4), correction=0, keepdim=True))


def match_ends(latents: Tensor, free: Sequence[int]) -> None:
    """Gives the ends of a redone range, in place, the colours of the latents beside them."""
    fade = min(_FADE, (len(free) + 1) // 2)
    for edge, step in ((free[0], 1), (free[-1], -1)):
        if 0 < edge - step < latents.shape[2]:  # the first latent is a single picture, and unlike the others
            own, wanted = (_moments(latents[:, :, n, None]) for n in (edge, edge - step))
            gain = wanted[0] / own[0].clamp(min=1e-6)
            for n, place in enumerate(free[::step][:fade]):
                latent = latents[:, :, place, None]
                latent.lerp_(gain * (latent - own[1]) + wanted[1], 1 - (n + 1) / (fade + 1))


@dataclass(frozen=True)
class ColourHold:
    """The state between two blocks. With `inherited`, a block is sampled from the corrected one before it."""

    strength: float
    inherited: bool
    reference: Tensor | None = None  # the moments to go back to
    correction: tuple[Tensor | float, Tensor | float] = (1.0, 0.0)  # the gain and offset at the last block's end

    def correct(self, latents: Tensor, free: Tensor | float, restart: bool) -> "ColourHold":
        """Corrects the next block in place, as far as it is `free`. With `restart`, it becomes the reference.

        The correction rises through the block, so that nothing jumps at its border.
        """
        end, wanted = _moments(latents[:, :, -_END:]), None if restart else self.reference
        before = (1.0, 0.0) if self.inherited else self.correction
        gain, offset = before
        if wanted is not None:
            shown = torch.stack([gain * end[0], gain * end[1] + offset])
            distance = (shown - wanted).square().sum(0).mean(1, True).sqrt() / wanted[0].square().mean(1, True).sqrt()
            wanted = torch.where(distance > _NEW_SCENE, shown, wanted)
            deviation, mean = end.lerp(wanted, self.strength)
            gain = deviation / end[0].clamp(min=1e-6)
            offset = mean - gain * end[1]
        rising = torch.linspace(0, 1, latents.shape[2] + 1)[1:, None, None]
        gains, offsets = (old + rising * (new - old) for old, new in zip(before, (gain, offset), strict=True))
        latents += free * ((gains - 1) * latents + offsets)
        if wanted is None:  # a video's first latent is a single picture, and unlike the others
            wanted = _moments(latents[:, :, -_END:] if restart else latents[:, :, latents.shape[2] > 1 :])
        return replace(self, reference=wanted, correction=(gain, offset))
