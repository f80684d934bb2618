"""Wan's camera models. The path is encoded latent by latent, so each rank of the first stage encodes only its own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sparsp_core.host.families.base import Args
from sparsp_core.host.families.long_video import LongVideo, Timed
from sparsp_core.host.families.muted import mute
from sparsp_core.host.families.wan import Wan, WanForward, with_timed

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
        mute(network, modules, _ENCODER, lambda given: given["x"].new_zeros(()))
