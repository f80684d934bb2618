"""Every adapter, and how a model, a VAE or a ControlNet finds its own. A new one is listed here."""

import contextlib
from collections.abc import Mapping
from typing import Any

from sparsp_core.errors import InputError
from sparsp_core.models.adapter import Args, GenericAdapter, Layer, ModelAdapter
from sparsp_core.models.controlnet import ControlNetAdapter
from sparsp_core.models.hunyuan import Hunyuan, Hunyuan15, HunyuanVae
from sparsp_core.models.kandinsky import Kandinsky
from sparsp_core.models.long_video import LongVideo
from sparsp_core.models.ltx.network import Ltx, LtxWithAudio
from sparsp_core.models.ltx.vae import LtxVae
from sparsp_core.models.minimax.controlnet import MiniMaxControl
from sparsp_core.models.minimax.network import MiniMax
from sparsp_core.models.minimax.vae import MiniMaxVae
from sparsp_core.models.mismatch import UnfitVaeError
from sparsp_core.models.vae import Overlap, VaeAdapter
from sparsp_core.models.wan.animate2 import Animate2
from sparsp_core.models.wan.network import Scail, Wan
from sparsp_core.models.wan.side_layers import Animate, Dancer, SoundToVideo, Vace
from sparsp_core.models.wan.talk import Talk
from sparsp_core.models.wan.uni3c import Uni3c
from sparsp_core.models.wan.vae import WanVae
from sparsp_core.models.wan.variants import Camera, Humo

_WANS = (Wan, Vace, Camera, Scail, SoundToVideo, Dancer, Animate, Animate2, Humo)
_OTHERS = (Ltx, LtxWithAudio, Hunyuan, Hunyuan15, MiniMax, Kandinsky)
ADAPTERS = {name: kind() for kind in (*_WANS, *_OTHERS) for name in kind.classes}
_VAES = (WanVae(), LtxVae(), HunyuanVae(), MiniMaxVae())
CONTROLNETS = {kind.name: kind for kind in (Talk(), Uni3c(), MiniMaxControl())}
CONTROLNET_VALUES = "sparsp_sides"  # the transformer option with each ControlNet's values for a model call
_GENERIC = GenericAdapter()


def video_of(channels: int, sound: bool) -> LongVideo:
    """How latents with so many channels treat time, for a node that has no model. Wan stands for HunyuanVideo too."""
    names = {16: "WAN21", 48: "WAN22", 32: "HunyuanVideo15", 24: "MiniMaxH3", 128: "LTXAV" if sound else "LTXV"}
    if not (video := channels in names and ADAPTERS[names[channels]].long_video(names[channels])):
        raise InputError(f"samples has {channels} channels, so it is not from a model that SparSP can stream.")
    return video


def adapter_name(model: Any) -> str:
    """Returns the name of the nearest of a model's classes that has an adapter, or "" if there is none."""
    stock = (kind.__name__ for kind in type(model).__mro__ if kind.__module__ == "comfy.model_base")
    return next((name for name in stock if name in ADAPTERS), "")


def adapter_of(model: Any, adapter: str | None = None) -> ModelAdapter:
    return ADAPTERS.get(adapter_name(model) if adapter is None else adapter, _GENERIC)


def vae_adapter_of(network: Any) -> VaeAdapter | None:
    return next((family for family in _VAES if family.owns(network)), None)


def sees_whole_video(network: Any) -> bool:
    """Whether every frame of a VAE depends on all the latents."""
    with contextlib.suppress(UnfitVaeError):
        return HunyuanVae().owns(network)
    return False


def vae_overlap(network: Any) -> Overlap:
    """Returns the latents that a VAE needs around a piece, or the default if no adapter can read it."""
    with contextlib.suppress(UnfitVaeError):
        if family := vae_adapter_of(network):
            return family.overlap(network)
    return Overlap()


def controlnet_kind(name: str) -> ControlNetAdapter:
    """Returns the adapter of a ControlNet that is named by its kind and its number, such as uni3c_0."""
    return CONTROLNETS[name.partition("_")[0]]


def split_controlnets(options: Mapping[str, Any]) -> tuple[Args, dict[str, Any]]:
    """Returns the transformer options without the ControlNets' patches, and those patches by name."""
    rest, found = dict(options), dict[str, Any]()
    for kind in CONTROLNETS.values():
        rest, patches = kind.take(rest)
        found |= {f"{kind.name}_{turn}": patch for turn, patch in enumerate(patches)}
    return rest, found


def layers_of(family: ModelAdapter, network: Any) -> list[Layer]:
    layers = family.layers(network)
    for name, controlnet in getattr(network, "sides", {}).items():
        for index, layer in enumerate(layers):
            own = controlnet_kind(name).modules(controlnet, index)
            layers[index] = layer.joined(*([f"sides.{name}.{path}" for path in paths] for paths in own))
    return layers
