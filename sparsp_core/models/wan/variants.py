"""Adapters for Wan's camera models and HuMo.

The camera's path is encoded latent by latent, so each rank of the first stage encodes only its own. HuMo's sequence is
[video, reference], and each layer attends to the sound latent by latent.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsp_core.models.adapter import Args
from sparsp_core.models.argument_capture import capture
from sparsp_core.models.long_video import LongVideo, Timed
from sparsp_core.models.wan.network import Wan, WanForward, tokens_in, with_timed

_ENCODER = "control_adapter"


class CameraForward(WanForward):
    def enter(self, args: Args) -> list[Tensor]:
        (x,), rank, grid = super().enter(args), self.rank, self.rank.grid
        if rank.stage or (path := self.inputs.get("camera_conditions")) is None:
            return [x]
        first, last = (int(end) // grid.area for end in rank.positions(self.length, 0, on_cpu=True).aminmax())
        # `expand` refuses a path of another size, as the model's own sum does.
        own = path.expand(-1, -1, grid.latents, -1, -1)[:, :, first : last + 1]
        encoded = self.network.real[_ENCODER](own).to(x.dtype).expand(-1, -1, -1, grid.height, grid.width)
        return [x + encoded.flatten(2).mT.index_select(1, rank.positions(self.length, 0) - first * grid.area)]


class Camera(Wan):
    classes = ("WAN21_Camera",)
    forward = CameraForward

    def long_video(self, name: str) -> LongVideo:
        return with_timed(super().long_video(name), camera_conditions=Timed(fits="length"))

    def adopt(self, network: Any, modules: Mapping[str, Any]) -> None:
        capture(network, modules, _ENCODER, lambda given: given["x"].new_zeros(()))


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
