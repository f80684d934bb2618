"""The MiniMax H3 VAE: a transformer that decodes tiles of a few latents each, which ComfyUI then blends."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsp_core.models.mismatch import UnfitVaeError
from sparsp_core.models.vae import Steps, VaeAdapter


class _ChunkSteps:
    """Decodes chunk by chunk. A chunk's first frames blend with the chunk before, which is replayed from memory."""

    def __init__(self, network: Any, shows: bool) -> None:
        self._network, self._shows, self._decode_chunk = network, shows, network._adaptive_decode
        network._adaptive_decode = self._chunk
        self._held: Tensor | None = None
        self._latest: Tensor | None = None  # the pixels of the first chunk that is held
        self._again = False

    def _chunk(self, *args: Any, **kwargs: Any) -> Tensor | None:
        if not self._again:
            self._latest = self._decode_chunk(*args, **kwargs)
        self._again = False
        return self._latest

    def feed(self, latents: Tensor, last: bool) -> Iterator[Tensor]:
        network, self._again = self._network, self._latest is not None
        stride, overlap = network.tokens_chunk_size, network.token_overlap
        held = self._held = latents if self._held is None else torch.cat([self._held, latents], 2)
        chunks = (held.shape[2] - overlap) // stride
        if not last:
            if chunks <= self._again:
                return
            held, self._held = held[:, :, : chunks * stride + overlap], held[:, :, (chunks - 1) * stride :]
        shown = network.clip_length * self._again
        batch, channels, frames, *picture = network.decode_output_shape(held.shape)
        length = (frames if last else chunks * network.clip_length) if self._shows or frames == 1 else 0
        pixels = network.decode(held, held.new_empty((batch, channels, length, *picture), dtype=torch.float32))
        if self._latest is None:
            raise NotImplementedError("it does not decode chunk by chunk")
        yield pixels[:, :, shown:]


class MiniMaxVae(VaeAdapter):
    signed, piece, shortest = False, 5, 7

    def owns(self, network: Any) -> bool:
        return type(network).__module__ == "comfy.ldm.minimax.vae"

    def layers(self, network: Any) -> Any:
        if getattr(network, "noncausal", False):  # the Sol decoder, which also goes around its layers' forward
            raise UnfitVaeError("decodes a whole clip at once, with no tiles for the workers to pass on")
        (layers,) = (child for child in network.decoder.children() if isinstance(child, torch.nn.ModuleList))
        return layers

    def steps(self, network: Any, share: tuple[int, int], shows: bool) -> Steps:
        return _ChunkSteps(network, shows)
