"""Narrow video VAEs with random weights, made by ComfyUI's own loader.

It builds most of them at one size only, so their classes are given smaller sizes while it runs.
"""

import contextlib
import importlib
import json
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from testkit import random_models

KINDS = ("wan21", "wan22", "ltx", "hunyuan", "hunyuan15", "minimax")
CHANNELS = dict(zip(KINDS, (16, 48, 128, 16, 32, 24), strict=True))


@contextlib.contextmanager
def _resized(module: str, classes: str, **sizes: Any) -> Iterator[None]:
    def smaller(original: Callable[..., None]) -> Callable[..., None]:
        return lambda self, **given: original(self, **given | sizes)

    with contextlib.ExitStack() as stack:
        for kind in (getattr(importlib.import_module(f"comfy.ldm.{module}"), name) for name in classes.split()):
            stack.enter_context(mock.patch.object(kind, "__init__", smaller(kind.__init__)))
        yield


def _load(telltales: dict[str, tuple[int, ...]], config: dict[str, Any] | None = None) -> Any:
    """`telltales` are the weights by which ComfyUI knows the kind."""
    import comfy.sd

    with mock.patch.object(torch.nn.Module, "load_state_dict", return_value=([], [])):
        weights = {name: torch.empty(shape) for name, shape in telltales.items()}
        vae = comfy.sd.VAE(weights, metadata=config and {"config": json.dumps({"vae": config})})
    weights = random_models.randomised(lambda **_: vae.first_stage_model)
    vae.first_stage_model.load_state_dict({k: 1 + w if "std" in k else w for k, w in weights.items()})
    return vae


def ltx_config(width: int, layers: int = 1, noise: bool = False, **more: Any) -> dict[str, Any]:
    """As LTX-Video 0.9.5 and later have it."""
    scale = ["res_x", {"num_layers": layers, "inject_noise": noise}]
    blocks = [scale, ["compress_all", {"residual": True, "multiplier": 2}]] * 3 + [scale]
    config = {"dims": 3, "latent_channels": 128, "patch_size": 4, "norm_layer": "pixel_norm", "causal_decoder": False}
    config |= {"decoder_blocks": blocks, "encoder_blocks": [], "latent_log_var": "uniform"}
    return config | {"timestep_conditioning": noise, "decoder_base_channels": width, **more}


@contextlib.contextmanager
def minimax_sizes(width: int, **more: Any) -> Iterator[None]:
    with (
        _resized("minimax.vae", "EncoderFCN3D", ch=32, ch_mult=[1] * 6),
        _resized("minimax.vae", "ViT3DDecoder", **{"heads": width // 64, "num_layers": 4, **more}),
    ):
        yield


def for_sound(kind: str) -> Any:
    """LTX-2's or MiniMax H3's audio VAE. Its convolutions reach as far as the released ones'."""
    import comfy.sd

    if kind == "minimax":
        with _resized("minimax.audio_vae", "MiniMaxH3AudioVAE", encoder_dim=2, latent_dim=64, decoder_dim=128):
            vae = _load({"pre_block.attn.zero_k_bias": (1,)})
    else:
        module = importlib.import_module("comfy.ldm.lightricks.vae.causal_audio_autoencoder")
        config = module.CausalAudioAutoencoder.get_default_config(None)
        config["model"]["params"]["ddconfig"]["ch"] = 32
        vocoder = {"upsample_initial_channel": 64, "upsample_rates": [6, 5, 2, 2, 2], "stereo": True, "resblock": "1"}
        vocoder |= {"upsample_kernel_sizes": [16, 15, 8, 4, 4], "resblock_kernel_sizes": [3, 7, 11]}
        metadata = {"config": json.dumps({"audio_vae": config, "vocoder": vocoder})}
        with mock.patch.object(torch.nn.Module, "load_state_dict", return_value=([], [])):
            vae = comfy.sd.VAE({"vocoder.resblocks.0.convs1.0.weight": torch.empty(1)}, metadata=metadata)
    weights = random_models.randomised(lambda **_: vae.first_stage_model)
    weights = {name: 1 + w if "std" in name else 0.3 * w if "conv_post" in name else w for name, w in weights.items()}
    filters = {name: w.abs() / w.abs().sum() for name, w in weights.items() if name.endswith("filter")}
    vae.first_stage_model.load_state_dict(weights | filters)
    return vae


def make(kind: str, width: int, **more: Any) -> Any:
    """`width` is the channels of its last layers. HunyuanVideo 1.0's is a multiple of 32, and MiniMax H3's of 64."""
    import comfy.sd

    if kind == "wan21":
        return comfy.sd.VAE(random_models.wan_vae(width))
    if kind == "wan22":
        telltales = ("decoder.middle.0.residual.0.gamma", "decoder.upsamples.0.upsamples.0.residual.2.weight")
        with _resized("wan.vae2_2", "WanVAE", dim=8, dec_dim=width):
            return _load(dict.fromkeys(telltales, (1,)))
    if kind == "ltx":
        with _resized("lightricks.vae.causal_video_autoencoder", "Decoder", base_channels=width):
            return _load({"decoder.up_blocks.0.res_blocks.0.conv1.conv.weight": (1,)}, ltx_config(width, **more))
    if kind == "hunyuan":
        with _resized("modules.diffusionmodules.model", "Encoder Decoder", **{"ch": width, **more}):
            return _load({"decoder.conv_in.conv.weight": (1, 16), "post_quant_conv.weight": (16, 16)})
    if kind == "hunyuan15":
        widths = [width * times for times in (1, 2, 4, 8, 8)]
        with _resized("hunyuan_video.vae_refiner", "Encoder Decoder", block_out_channels=widths):
            return _load({"decoder.conv_in.conv.weight": (1, 32)})
    telltales = ("decoder.transformer_blocks.0.scale1", "encoder.down.5.block.0.conv1.weight")
    with minimax_sizes(width, **more):
        return _load(dict.fromkeys(telltales, (1,)))
