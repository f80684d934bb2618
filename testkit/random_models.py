"""Models with random weights, built from ComfyUI's own classes and saved as its loaders expect them."""

import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

Weights = dict[str, Tensor]


def randomised(build: Callable[..., torch.nn.Module], seed: int = 0, dtype: torch.dtype = torch.float32) -> Weights:
    """Sized so that every layer matters to the output, and nothing overflows."""
    import comfy.ops

    generator, weights = torch.Generator().manual_seed(seed), {}
    network = build(dtype=torch.float32, device="meta", operations=comfy.ops.disable_weight_init)
    for name, empty in network.state_dict().items():
        values = torch.randn(empty.shape, generator=generator)
        if name.endswith(("weight", "scale", "gamma")):
            values = 1 + 0.1 * values if empty.numel() == len(empty) else values * empty[0].numel() ** -0.5
        else:
            values *= 0.1
        weights[name] = values.to(dtype)
    return weights


def save(weights: Weights, path: Path, config: dict[str, Any] | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(weights, path, config and {"config": json.dumps(config)})


def wan(heads: int = 3, layers: int = 5, seed: int = 0, dtype: torch.dtype = torch.float32, **more: Any) -> Weights:
    from comfy.ldm.wan import model

    kind = model.VaceWanModel if "vace_layers" in more else model.WanModel
    shape = {"dim": 128 * heads, "ffn_dim": 256, "num_heads": heads, "num_layers": layers, **more}
    return randomised(lambda **common: kind(**shape, **common), seed, dtype)


_WAN_VARIANTS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "camera": ("model", "CameraWanModel", {"in_dim": 32}),
    "s2v": ("model", "WanModel_S2V", {}),
    "humo": ("model", "HumoWanModel", {}),
    "animate": ("model_animate", "AnimateWanModel", {"in_dim": 36}),
    "animate2": ("model_animate2", "WanAnimate2Model", {}),
    "scail2": ("model", "SCAIL2WanModel", {}),
    "dancer": ("model_wandancer", "WanDancerModel", {"in_dim": 36}),
}


def wan_variant(name: str, heads: int = 3, layers: int = 5, **more: Any) -> tuple[Weights, dict[str, Any] | None]:
    """Its weights and the config for its file. Animate needs a multiple of five layers."""
    module, kind, own = _WAN_VARIANTS[name]
    build = getattr(importlib.import_module(f"comfy.ldm.wan.{module}"), kind)
    shape = {"dim": 128 * heads, "ffn_dim": 256, "num_heads": heads, "num_layers": layers, **own, **more}
    config = {"transformer": {"model_type": name}} if name == "animate2" else None  # its weights are plain Wan's
    return randomised(lambda **common: build(**shape, **common)), config


def kandinsky(heads: int = 3, layers: int = 5) -> Weights:
    from comfy.ldm.kandinsky5.model import Kandinsky5

    shape = {"model_dim": 64 * heads, "ff_dim": 256 * heads, "time_dim": 64, "num_visual_blocks": layers}
    return randomised(lambda **common: Kandinsky5(**shape, num_text_blocks=1, **common))


def wan_vae(width: int) -> Weights:
    from comfy.ldm.wan.vae import WanVAE

    return randomised(lambda **_: WanVAE(dim=width, z_dim=16, temperal_downsample=[False, True, True]))


def hunyuan(heads: int = 3, layers: tuple[int, int] = (2, 3), in_channels: int = 16, **more: Any) -> Weights:
    import dataclasses

    from comfy.ldm.hunyuan_video import model

    shape: dict[str, Any] = dict.fromkeys((field.name for field in dataclasses.fields(model.HunyuanVideoParams)), False)
    shape |= {"in_channels": in_channels, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 64, "theta": 256}
    shape |= {"hidden_size": 128 * heads, "num_heads": heads, "depth": layers[0], "depth_single_blocks": layers[1]}
    shape |= {"mlp_ratio": 4.0, "axes_dim": [16, 56, 56], "patch_size": [1, 2, 2], "vision_in_dim": None}
    shape |= {"qkv_bias": True, "guidance_embed": True, **more}
    return randomised(lambda **common: model.HunyuanVideo(**shape, **common))


def hunyuan15(heads: int = 3, layers: int = 5, upscaler: bool = False) -> Weights:
    shape = {"out_channels": 32, "patch_size": [1, 1, 1], "vec_in_dim": None, "vision_in_dim": 1152, "byt5": True}
    shape |= {"use_cond_type_embedding": True, "guidance_embed": False, "meanflow": upscaler}
    return hunyuan(heads, (layers, 0), 98 if upscaler else 65, **shape)


def ltx(audio: bool = False, heads: int = 32, layers: int = 5) -> tuple[Weights, dict[str, Any]]:
    """Its weights and the config for its file."""
    shape: dict[str, Any] = {"num_attention_heads": heads, "attention_head_dim": 8, "num_layers": layers}
    shape |= {"cross_attention_dim": 8 * heads, "caption_channels": 64}
    if audio:
        shape |= {"num_attention_heads": heads // 8, "attention_head_dim": 64, "use_middle_indices_grid": True}
        shape |= {"audio_num_attention_heads": 2, "audio_attention_head_dim": 32, "audio_cross_attention_dim": 64}
        shape |= {"connector_attention_head_dim": 32, "connector_num_attention_heads": 2, "rope_type": "split"}
    module = importlib.import_module(f"comfy.ldm.lightricks.{'av_model' if audio else 'model'}")
    kind = module.LTXAVModel if audio else module.LTXVModel
    return randomised(lambda **common: kind(**shape, **common)), {"transformer": shape}


def ltx_vae(causal: bool = False, layers: int = 1) -> tuple[Weights, dict[str, Any]]:
    """LTX-Video's strides, with `layers` at each scale."""
    from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE

    scales = [["res_x", {"num_layers": layers}], ["compress_all", {}]] * 3 + [["res_x", {"num_layers": layers}]]
    config = {"dims": 3, "latent_channels": 128, "blocks": scales, "patch_size": 4, "causal_decoder": causal}
    config |= {"norm_layer": "pixel_norm", "latent_log_var": "uniform"}
    return randomised(lambda **_: VideoVAE(config=config)), {"vae": config}


def minimax(heads: int = 3, layers: int = 5) -> Weights:
    from comfy.ldm.minimax.model import MiniMaxH3Model

    shape = {"hidden_size": 128 * heads, "num_attention_heads": heads, "num_layers": layers, "text_dim": 64}
    shape |= {"ffn_hidden_size": 256 * heads, "time_embed_hidden_size": 64, "time_embed_dim": 64}
    return randomised(lambda **common: MiniMaxH3Model(**shape, **common))


def lora(weights: Weights, seed: int, rank: int = 4) -> Weights:
    """It changes every matrix in the layers, and one outside them."""
    generator, found = torch.Generator().manual_seed(seed), {}
    matrices = [name for name, weight in weights.items() if weight.ndim == 2 and name.endswith(".weight")]
    for name in [name for name in matrices if "blocks" in name] + [name for name in matrices if "blocks" not in name][
        :1
    ]:
        rows, columns = weights[name].shape
        stem = f"diffusion_model.{name.removesuffix('.weight')}"
        found[f"{stem}.lora_down.weight"] = torch.randn(rank, columns, generator=generator) * columns**-0.5
        found[f"{stem}.lora_up.weight"] = torch.randn(rows, rank, generator=generator) * 0.2
    return found
