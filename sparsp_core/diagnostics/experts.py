"""Random weights in the form of the Wan 2.2 I2V template's files: an expert in scaled fp8, and a LoRA for it."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

_FP8 = torch.float8_e4m3fn


@dataclass(frozen=True, kw_only=True)
class Size:
    heads: int
    feed_forward: int
    lora_rank: int
    width: int
    height: int
    text_tokens: int
    layers: int = 40
    patched: str = "blocks"  # a regular expression for the layers' matrices that the LoRA changes


REAL = Size(heads=40, feed_forward=13824, lora_rank=64, width=832, height=480, text_tokens=512)


def expert(size: Size, seed: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the random weights of one expert, and those of its LoRA."""
    import comfy.ops
    from comfy.ldm.wan.model import WanModel

    shape = {"dim": 128 * size.heads, "ffn_dim": size.feed_forward, "num_heads": size.heads, "num_layers": size.layers}
    empty = WanModel(**shape, in_dim=36, device="meta", operations=comfy.ops.disable_weight_init).state_dict()
    for_model, for_lora = (torch.Generator().manual_seed(seed) for _ in range(2))
    weights, lora = {"scaled_fp8": torch.zeros(2, dtype=_FP8)}, dict[str, Tensor]()
    for key, tensor in empty.items():  # one at a time, since all in fp32 would be 57 GB
        values = torch.randn(tensor.shape, generator=for_model)
        if tensor.ndim != 2:
            weights[key] = (0.1 * values + ("norm" in key and key.endswith("weight"))).half()
            continue
        (rows, columns), module = tensor.shape, key.removesuffix(".weight")
        weights[key] = (64 * values).clamp_(-448, 448).to(_FP8)
        weights[f"{module}.scale_weight"] = torch.tensor(columns**-0.5 / 64)
        if "blocks" in key:
            down = torch.randn(size.lora_rank, columns, generator=for_lora) * columns**-0.5
            up = torch.randn(rows, size.lora_rank, generator=for_lora) * 0.2
            lora |= {f"diffusion_model.{module}.lora_down.weight": down, f"diffusion_model.{module}.lora_up.weight": up}
    return weights, {key: (0.3 * value).half() for key, value in lora.items() if re.search(size.patched, key)}
