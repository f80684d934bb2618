"""The requests that tell workers which weights to map, to merge and to keep on their cards."""

from dataclasses import dataclass
from typing import Any

import torch

from sparsp_core.pool.requests import Request
from sparsp_core.weights.remote import RemoteAddress
from sparsp_core.weights.shared import SharedAddress


@dataclass(frozen=True, kw_only=True)
class LoadModel(Request[None]):
    """Maps a model's shared weights and builds the network for these `layers`. With None, only drops earlier ones."""

    model: str
    build_config: dict[str, Any]
    dynamic: bool
    contents: SharedAddress | RemoteAddress
    layers: tuple[int, int] | None


@dataclass(frozen=True, kw_only=True)
class Merge(Request[None]):
    """Starts to merge `patches` into these parts of a loaded model. The reply does not wait for the merge."""

    model: str
    patches: SharedAddress
    parts: list[int]
    dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class Arrange(Request[None]):
    """Chooses the weights that stay on the card, for a run that uses these `models` and leaves `room` for them."""

    models: list[str]
    room: int
    pin_budget: int


@dataclass(frozen=True)
class Offload(Request[None]):
    """Takes the weights off the device, to leave it to ComfyUI."""


@dataclass(frozen=True)
class KeepOnly(Request[None]):
    models: list[str]


@dataclass(frozen=True)
class LoadDecoder(Request[None]):
    """Maps a VAE's weights. With no `contents`, only drops the earlier ones."""

    build_config: dict[str, Any]
    contents: SharedAddress | RemoteAddress | None
