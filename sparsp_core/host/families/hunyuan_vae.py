"""The VAEs of HunyuanVideo 1.0 and 1.5. Their attention spans the whole video, so they have no cache to carry on."""

from typing import Any

import torch

from sparsp_core.host.families.base_vae import VaeFamily


class HunyuanVae(VaeFamily):
    def owns(self, network: Any) -> bool:
        decoder: Any = getattr(network, "decoder", None)
        if type(decoder).__module__ == "comfy.ldm.modules.diffusionmodules.model":  # also that of many image VAEs
            return isinstance(getattr(decoder.conv_in, "conv", None), torch.nn.Conv3d)
        return type(decoder).__module__ == "comfy.ldm.hunyuan_video.vae_refiner" and decoder.refiner_vae

    def carries(self, network: Any) -> bool:
        return False
