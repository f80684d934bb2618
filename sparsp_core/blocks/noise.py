"""The starting noise of a video, and each block's own seed."""

import hashlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsp_core.planner.windows import Plan


def block_seed(seed: int, block: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {block}".encode()).digest()[:7], "little")


def coordinated_order(plan: Plan, seed: int) -> list[int]:
    """Returns each latent's place in a pool of noise that is as long as a window.

    The latents that a window adds take, shuffled, the noise of those that it drops. So no window repeats a latent
    and all share the same ones. An anchor stays in every window, and keeps its noise to itself. A lead-in
    is outside the pool: the first window has none, and so would differ from all the others.
    """
    settings, latents = plan.settings, plan.blocks[-1].stop
    size = settings.block_latents + settings.context_latents
    order = list(range(min(latents, size + settings.anchor)))
    stops = [window.kept.stop for window in plan.windows]
    generator = torch.Generator().manual_seed(block_seed(seed, -1))
    for stop in sorted({*range(stops[0], 0, -settings.block_latents), *stops}):
        if stop > len(order):
            dropped = order[len(order) - size : stop - size]
            order += [dropped[i] for i in torch.randperm(len(dropped), generator=generator).tolist()]
    return order


class Noise:
    """A video's starting noise, by latent. `draw(n)` gives the noise of a clip of n latents."""

    def __init__(self, plan: Plan, seed: int, draw: Callable[[int], Tensor]) -> None:
        coordinated = plan.settings.noise_mode == "coordinated"
        self.order = coordinated_order(plan, seed) if coordinated else list(range(plan.blocks[-1].stop))
        self.pool = draw(max(self.order) + 1)

    def at(self, latents: Sequence[int]) -> Tensor:
        return self.pool[:, :, [self.order[latent] for latent in latents]]
