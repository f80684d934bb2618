"""What the engine asks about a VAE's network, answered by the family that it belongs to."""

from sparsp_core.host.families.ltx_vae import causal_reach
from sparsp_core.host.families.wan_vae import CausalSteps, carries_cache, colour_channels, narrowness

__all__ = ["CausalSteps", "carries_cache", "causal_reach", "colour_channels", "narrowness"]
