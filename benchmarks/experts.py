"""Random weights in the form of the Wan 2.2 I2V template's files: two experts in scaled fp8, with a LoRA for each."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from scripts import random_models

NAMES = ("high", "low")
_FP8 = torch.float8_e4m3fn


@dataclass(frozen=True, kw_only=True)
class Size:
    heads: int
    feed_forward: int
    lora_rank: int
    width: int
    height: int
    text_tokens: int
    patched: str = "blocks"  # a regular expression for the matrices that the LoRA changes


REAL = Size(heads=40, feed_forward=13824, lora_rank=64, width=832, height=480, text_tokens=512)
SCALED = Size(heads=2, feed_forward=688, lora_rank=3, width=208, height=48, text_tokens=13)  # for scaled-down cards
QUICK = replace(SCALED, patched=r"self_attn\.q|9\.ffn\.0")  # for tests, since a CPU merges slowly


def write(models: Path, size: Size) -> int:
    """Files that exist are kept. It gives the bytes of one expert."""
    import comfy.ops
    from comfy.ldm.wan.model import WanModel

    shape = {"dim": 128 * size.heads, "ffn_dim": size.feed_forward, "num_heads": size.heads, "num_layers": 40}
    empty = WanModel(**shape, in_dim=36, device="meta", operations=comfy.ops.disable_weight_init).state_dict()
    for seed, name in enumerate(NAMES):
        path, lora = (models / kind / f"{name}.safetensors" for kind in ("diffusion_models", "loras"))
        if lora.exists():
            continue
        generator, weights = torch.Generator().manual_seed(seed), {"scaled_fp8": torch.zeros(2, dtype=_FP8)}
        for key, tensor in empty.items():  # one at a time, since all in fp32 would be 57 GB
            values = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim == 2:
                weights[key] = (64 * values).clamp_(-448, 448).to(_FP8)
                weights[key.replace(".weight", ".scale_weight")] = torch.tensor(tensor.shape[1] ** -0.5 / 64)
            else:
                weights[key] = (0.1 * values + ("norm" in key and key.endswith("weight"))).half()
        random_models.save(weights, path)
        changes = random_models.lora(empty, seed, size.lora_rank)
        random_models.save(
            {key: (0.3 * value).half() for key, value in changes.items() if re.search(size.patched, key)}, lora
        )
    random_models.save(random_models.wan_vae(4), models / "vae" / "narrow.safetensors")
    return path.stat().st_size
