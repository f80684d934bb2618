"""HuMo. The sequence is [video, reference], and each layer attends to the sound latent by latent."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsp_core.host.families.base import Args
from sparsp_core.host.families.wan import Wan, WanForward, tokens_in

_FORWARD = "sparsp_forward"
_SOUND_TOKENS = 16  # for each latent


class _ByLatent(torch.nn.Module):
    def __init__(self, real: Any) -> None:
        super().__init__()
        self.real = real

    def forward(self, x: Tensor, audio: Tensor, transformer_options: Args) -> Tensor:
        forward, sound = transformer_options[_FORWARD], audio.unflatten(1, (-1, _SOUND_TOKENS))
        frames = forward.frames(sound.shape[1], forward.length // sound.shape[1])
        return frames.through(lambda rows: self.real(rows, frames.of(sound).flatten(1, 2), transformer_options), x)


class HumoForward(WanForward):
    def layer(self, index: int, hidden: list[Tensor], args: Args, block: Callable[[Args], Args]) -> list[Tensor]:
        options = args["transformer_options"] | {_FORWARD: self}
        return super().layer(index, hidden, args | {"transformer_options": options}, block)


class Humo(Wan):
    classes = ("WAN21_HuMo",)
    forward = HumoForward

    def further_tokens(self, inputs: Args) -> int:
        return tokens_in(inputs.get("reference_latent"))

    def long_video(self, name: str) -> Any:
        return None

    def adopt(self, network: Any, modules: Mapping[str, Any]) -> None:
        for layer in self.layers(network):
            block = modules[layer.modules[0]]
            block.audio_cross_attn_wrapper = _ByLatent(block.audio_cross_attn_wrapper)
