"""An extra loss for the start of training. Left alone, so small a model does not find out how to follow a shape."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsp_core import toy
from testkit.toy_clips import SIZE

_SIDE = SIZE // 16
_LATENTS_AWAY = {1: (-2, 2), 2: (-1,), 3: (1,)}  # by layer; the first and last are left free


@functools.cache
def _path(latents: int, direction: str, layer: int) -> Tensor:
    """[queries, keys]: where the content of each token is, some latents earlier or later."""
    where = torch.cartesian_prod(torch.arange(latents), torch.arange(_SIDE), torch.arange(_SIDE))
    later, down, right = (where[None] - where[:, None]).unbind(2)
    if direction == toy.ANY:
        return torch.zeros_like(later, dtype=torch.bool)
    dx, dy = toy.DIRECTIONS[direction]
    on_path = ((right - dx * later) % _SIDE == 0) & ((down - dy * later) % _SIDE == 0)
    return on_path & torch.isin(later, torch.tensor(_LATENTS_AWAY[layer]))


class Guide:
    """An attention override. Its `loss` is low when the middle layers attend along the prompt's direction."""

    def __init__(self, latents: int, directions: list[str]) -> None:
        self._latents, self._directions, self._layer = latents, directions, -1
        self.loss = torch.zeros(())

    def __call__(self, stock: Callable[..., Tensor], q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if q.shape == k.shape:
            self._layer += 1
            if self._layer in _LATENTS_AWAY:
                paths = torch.stack([_path(self._latents, direction, self._layer) for direction in self._directions])
                mass = ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) * paths).sum(-1)
                self.loss = self.loss - (torch.log(mass + 1e-4) * paths.any(-1)).mean()
        return stock(q, k, *args, **kwargs)
