"""The toy's world: one bright shape that glides over a dark background and wraps round at the edges."""

import random
from dataclasses import dataclass

import torch
from einops import rearrange

from sparsp_core import toy

SIZE = 64
RADIUS = 13.0
PIXELS_PER_FRAME = 4  # one token for each latent; a model with one head cannot follow half a token


@dataclass(frozen=True)
class Scene:
    colour: str
    shape: str
    direction: str

    @classmethod
    def draw(cls) -> "Scene":
        return cls(random.choice(list(toy.COLOURS)), random.choice(toy.SHAPES), random.choice(list(toy.DIRECTIONS)))


def render(scene: Scene, latents: int) -> torch.Tensor:
    """A clip [3, frames, SIZE, SIZE] in -1..1, with a random start and background."""
    moments = torch.arange(4.0 * latents - 3)
    moments[0] = -1.5  # the first latent's single frame lies a whole token before the middle of the second's four
    travelled = moments[:, None] * PIXELS_PER_FRAME
    dx, dy = (
        ((torch.arange(SIZE) - random.uniform(0, SIZE) - sign * travelled) % SIZE - SIZE / 2).abs()
        for sign in toy.DIRECTIONS[scene.direction]
    )
    dx, dy = dx[:, None, :], dy[:, :, None]
    if scene.shape == "circle":
        inside = RADIUS - torch.hypot(dx, dy)
    elif scene.shape == "square":
        inside = 0.88 * RADIUS - torch.maximum(dx, dy)
    else:
        inside = 0.88 * RADIUS - (dx + dy) * 0.5**0.5
    cover = (inside / 1.5 + 0.5).clamp_(0, 1)
    background = (torch.rand(3, 1, 1, 1) * 0.3) * 2 - 1
    colour = torch.tensor(toy.COLOURS[scene.colour]).view(3, 1, 1, 1) * 2 - 1
    return torch.addcmul(background, cover, colour - background)


def to_latents(clip: torch.Tensor) -> torch.Tensor:
    """The normalised latents [16, latents, h, w] that the toy VAE is taught to use.

    Twelve channels hold the colours of a cell's four quarters and four hold their change in brightness.
    A fixed code lets the transformer and the VAE train at the same time.
    """
    small = torch.nn.functional.avg_pool2d(clip, 4)
    small = torch.cat([small[:, :1].expand(-1, 3, -1, -1), small], 1)
    middle = rearrange(small, "c (t f) h w -> f c t h w", f=4)[1:3]
    colour = (middle.mean(0) + 0.55) * 2.5
    change = (middle[1] - middle[0]).mean(0, keepdim=True) * 3
    return rearrange(torch.cat([colour, change]), "c t (h a) (w b) -> (c a b) t h w", a=2, b=2)
