"""The VAE of LTX-Video and LTX-2. Newer hosts give it a cache, with which a video decodes piece by piece."""

import math
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from sparsp_core.models.vae import AllAtOnce, Overlap, Steps, VaeAdapter

_MODULE = "comfy.ldm.lightricks.vae.causal_video_autoencoder"
_CHUNK_BYTES = 128 << 20  # of activations that go through a layer at once, on all workers together


def causal_reach(network: Any) -> int | None:
    """Returns how many earlier latents a frame depends on, or None unless this is an LTX decoder set to be causal."""
    decoder: Any = getattr(network, "decoder", None)
    if not getattr(decoder, "causal", False) or not hasattr(decoder, "up_blocks"):
        return None
    reach, frames_per_latent = 1.0, 1  # and one more, since a piece's first latent is decoded as a single picture
    for block in (decoder.conv_in, *decoder.up_blocks, decoder.conv_out):
        convolutions = [module for module in block.modules() if isinstance(module, torch.nn.Conv3d)]
        reach += sum(module.kernel_size[0] - 1 for module in convolutions) / frames_per_latent
        frames_per_latent *= block.stride[0] if isinstance(getattr(block, "stride", None), tuple) else 1
    return math.ceil(reach)


class _Pixels(list[Tensor]):
    """Collects pixels in the place of the decoder's output buffer, whose length is not known for a piece."""

    def __getitem__(self, _: Any) -> Any:
        return self

    def copy_(self, pixels: Tensor) -> None:
        self.append(pixels)


def _compact(state: Any) -> Any:
    """Copies the views in a cache, each of which would keep a whole chunk on the card while the pool samples."""
    if isinstance(state, tuple):
        return tuple(map(_compact, state))
    return state.clone() if isinstance(state, Tensor) and state.nbytes < state.untyped_storage().nbytes() else state


class _CachedSteps:
    """Decodes as the host does, except that the cache is kept and only the last piece ends the video."""

    def __init__(self, network: Any, share: tuple[int, int]) -> None:
        self._network, self._held = network, list[Tensor]()
        network.decoder.forward = network.decoder.forward_orig
        # In proportion to this worker's rows, so that all workers cut their chunks at the same frames.
        self._chunk_bytes = share[0] * (_CHUNK_BYTES // share[1])

    def feed(self, latents: Tensor, last: bool) -> Iterator[Tensor]:
        latents, pixels = torch.cat([*self._held, latents], 2), _Pixels()
        changes: dict[str, Any] = {"get_max_chunk_size": lambda _: self._chunk_bytes}
        if not last:  # the end needs a latent, and a stopped run brings none
            latents, self._held = latents[:, :, :-1], [latents[:, :, -1:]]
            changes["mark_conv3d_ended"] = lambda _: None
        if latents.shape[2]:
            with mock.patch.multiple(sys.modules[_MODULE], **changes):
                self._network.decode(latents, output_buffer=pixels)
        for cache in (getattr(module, "temporal_cache_state", {}) for module in self._network.modules()):
            cache.update({thread: None if last else _compact(state) for thread, state in cache.items()})
        yield from pixels


class LtxVae(VaeAdapter):
    def owns(self, network: Any) -> bool:
        return type(network).__module__ == _MODULE

    def carries(self, network: Any) -> bool:
        spans_time = isinstance(network.decoder.conv_norm_out, torch.nn.GroupNorm)
        return hasattr(network.decoder, "run_up") and not spans_time

    def steps(self, network: Any, share: tuple[int, int], shows: bool) -> Steps:
        return _CachedSteps(network, share) if hasattr(network.decoder, "run_up") else AllAtOnce(network)

    def overlap(self, network: Any) -> Overlap:
        reach = causal_reach(network)
        return Overlap() if reach is None else Overlap(before=reach, after=0)

    def adds_noise(self, network: Any) -> bool:
        return network.timestep_conditioning or any(getattr(m, "inject_noise", False) for m in network.modules())
