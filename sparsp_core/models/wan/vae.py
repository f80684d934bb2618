"""The Wan VAEs, which are causal: with their cache carried on, a video decodes piece by piece."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsp_core.models.vae import Steps, VaeAdapter

_MODULES = ("comfy.ldm.wan.vae", "comfy.ldm.wan.vae2_2")


def carries_cache(network: Any) -> bool:
    return type(network).__module__ in _MODULES


def colour_channels(network: Any) -> int:
    """Returns the number of channels that the VAE decodes to, or 3 for an unknown build.

    Some 2.1 VAEs give 4, with transparency, or 12, for a larger picture.
    """
    folded = getattr(network, "patch_size", 2) ** 2 if type(network).__module__ == _MODULES[1] else 1
    last = [module for name, module in network.named_modules() if name.startswith("decoder.head.")][-1:]
    return next((module.out_channels // folded for module in last if hasattr(module, "out_channels")), 3)


class CausalSteps:
    def __init__(self, network: Any) -> None:
        self._network, self._source = network, sys.modules[type(network).__module__]
        # The newer 2.1 decoder is wrong for one later latent at a time, unless it is the video's last.
        self._step = 2 if hasattr(self._source, "count_cache_layers") else 1
        self._cache: list[Any] = [None] * sum(1 for _ in network.decoder.modules())
        self._held: list[Tensor] = []
        self._first = True

    def feed(self, latents: Tensor, last: bool) -> Iterator[Tensor]:
        if latents.shape[2]:  # a stopped run ends with none
            self._held += self._network.conv2(latents).split(1, 2)
        while self._held and (self._first or last or len(self._held) >= self._step):
            count = 1 if self._first else 3 if self._step == 2 and len(self._held) == 3 else self._step
            x, self._held = torch.cat(self._held[:count], 2), self._held[count:]
            if hasattr(self._source, "unpatchify"):
                out = self._network.decoder(x, feat_cache=self._cache, feat_idx=[0], first_chunk=self._first)
                out = self._source.unpatchify(out, patch_size=getattr(self._network, "patch_size", 2))
            else:
                out = self._network.decoder(x, feat_cache=self._cache, feat_idx=[0])
            self._first = False
            yield from out if isinstance(out, list) else [out]


class WanVae(VaeAdapter):
    def owns(self, network: Any) -> bool:
        return carries_cache(network)

    def steps(self, network: Any, share: tuple[int, int], shows: bool) -> Steps:
        return CausalSteps(network)

    def memory_scale(self, network: Any) -> float:
        return min(1.0, next(iter(network.decoder.head.parameters())).numel() / 96)
