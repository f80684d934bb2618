"""How far the LTX-Video VAE looks along the video. It has no cache that can be carried on."""

import math
from typing import Any

import torch


def causal_reach(network: Any) -> int | None:
    """The earlier latents that a frame depends on, if this is its decoder and is configured as causal."""
    decoder: Any = getattr(network, "decoder", None)
    if not getattr(decoder, "causal", False) or not hasattr(decoder, "up_blocks"):
        return None
    reach, frames_per_latent = 1.0, 1  # and one more, since a piece's first latent is decoded as a single picture
    for block in (decoder.conv_in, *decoder.up_blocks, decoder.conv_out):
        convolutions = [module for module in block.modules() if isinstance(module, torch.nn.Conv3d)]
        reach += sum(module.kernel_size[0] - 1 for module in convolutions) / frames_per_latent
        frames_per_latent *= block.stride[0] if isinstance(getattr(block, "stride", None), tuple) else 1
    return math.ceil(reach)
