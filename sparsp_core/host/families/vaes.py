"""What the engine asks about a VAE's network, answered by the family that it belongs to."""

import contextlib
from typing import Any

from sparsp_core.host.families.base_vae import Overlap, VaeFamily
from sparsp_core.host.families.hunyuan_vae import HunyuanVae
from sparsp_core.host.families.ltx_vae import LtxVae
from sparsp_core.host.families.minimax_vae import MiniMaxVae
from sparsp_core.host.families.wan_vae import WanVae, carries_cache, colour_channels
from sparsp_core.host.mismatch import UnfitVaeError

__all__ = ["carries_cache", "colour_channels", "family_of", "overlap", "sees_whole_video"]

_FAMILIES = (WanVae(), LtxVae(), HunyuanVae(), MiniMaxVae())


def family_of(network: Any) -> VaeFamily | None:
    return next((family for family in _FAMILIES if family.owns(network)), None)


def sees_whole_video(network: Any) -> bool:
    """Whether every frame depends on all the latents."""
    with contextlib.suppress(UnfitVaeError):
        return HunyuanVae().owns(network)
    return False


def overlap(network: Any) -> Overlap:
    """ComfyUI's own decode needs it too, so a VAE that its adapter cannot read gets the usual one."""
    with contextlib.suppress(UnfitVaeError):
        if family := family_of(network):
            return family.overlap(network)
    return Overlap()
