"""What the engine asks about a VAE's network, answered by the family that it belongs to."""

from typing import Any

from sparsp_core.host.families.base_vae import VaeFamily
from sparsp_core.host.families.hunyuan_vae import HunyuanVae
from sparsp_core.host.families.ltx_vae import LtxVae
from sparsp_core.host.families.minimax_vae import MiniMaxVae
from sparsp_core.host.families.wan_vae import WanVae, carries_cache, colour_channels

__all__ = ["carries_cache", "colour_channels", "family_of"]

_FAMILIES = (WanVae(), LtxVae(), HunyuanVae(), MiniMaxVae())


def family_of(network: Any) -> VaeFamily | None:
    return next((family for family in _FAMILIES if family.owns(network)), None)
