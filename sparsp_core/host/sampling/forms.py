"""Between a latent's streams and the forms that ComfyUI has them in: nested in a LATENT, and flat inside a sampler."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import comfy.utils
import torch
from torch import Tensor

from sparsp_core.denoise.streams import Streams


def nested(parts: Sequence[Tensor]) -> Any:
    return parts[0] if len(parts) == 1 else importlib.import_module("comfy.nested_tensor").NestedTensor(parts)


def flat(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else comfy.utils.pack_latents(parts)[0]


def apart(packed: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    return [packed] if len(shapes) == 1 else comfy.utils.unpack_latents(packed, shapes)


@dataclass(frozen=True)
class Packing:
    """For these `latents`, whose parts have these `shapes`."""

    streams: Streams
    latents: Sequence[int]
    shapes: Sequence[torch.Size]

    def rows(self, packed: Tensor) -> Tensor:
        return self.streams.rows(apart(packed, self.shapes), self.latents)

    def flat(self, rows: Tensor) -> Tensor:
        return flat(self.streams.parts(rows, self.latents))
