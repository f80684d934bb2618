"""The files of the Wan 2.2 I2V template, with random weights: two experts, a LoRA for each, and a narrow VAE."""

from dataclasses import replace
from pathlib import Path

from sparsp_core.diagnostics.experts import Size, expert
from testkit import random_models

NAMES = ("high", "low")
SCALED = Size(heads=2, feed_forward=688, lora_rank=3, width=208, height=48, text_tokens=13)  # for scaled-down cards
QUICK = replace(SCALED, patched=r"self_attn\.q|9\.ffn\.0")  # for tests, since a CPU merges slowly


def write(models: Path, size: Size) -> int:
    """Files that exist are kept. It gives the bytes of one expert."""
    for seed, name in enumerate(NAMES):
        paths = [models / kind / f"{name}.safetensors" for kind in ("diffusion_models", "loras")]
        for weights, path in () if paths[1].exists() else zip(expert(size, seed), paths, strict=True):
            random_models.save(weights, path)
    random_models.save(random_models.wan_vae(4), models / "vae" / "narrow.safetensors")
    return paths[0].stat().st_size
