"""Makes every worker compute as ComfyUI's own card does, whichever card it has.

ComfyUI picks a model's operations by asking what its card supports. A quantised matmul also rounds its input, so a card
that answered for itself would give another video.
"""

import re
import sys
from collections.abc import Mapping
from typing import Any

import comfy.model_management as memory
import torch
from torch import Tensor

from sparsp_core import backend_flags, comfy_compat
from sparsp_core.out_of_memory import as_memory_error

_SUPPORTS = re.compile(r"supports_(\w+)_compute")
_LORA = "lora"
_FP32_SUMS = dict.fromkeys(("fp16_accumulation", "fp16_reduction", "bf16_reduction"), False)


def of_this_card() -> dict[str, Any]:
    """Returns whether this card has a matmul for each format, and the dtype in which LoRAs are merged on it."""
    device, queries = memory.get_torch_device(), filter(None, map(_SUPPORTS.fullmatch, dir(memory)))
    found: dict[str, Any] = {query[1]: bool(getattr(memory, query[0])(device)) for query in queries}
    if dtype := comfy_compat.lora_dtype(device):
        found[_LORA] = str(dtype).removeprefix("torch.")
    return found


def adopt(host: Mapping[str, Any]) -> set[str]:
    """Makes this worker report the host's card's abilities. Returns the formats for which it has no matmul."""
    own = of_this_card()
    for name, answer in host.items():
        if name == _LORA:
            memory.lora_compute_dtype = lambda device, answer=answer: getattr(torch, answer)
        else:
            setattr(memory, f"supports_{name}_compute", lambda device=None, answer=answer: answer)
    lacking = {name for name, answer in host.items() if answer is True and not own.get(name)}
    for module, name, emulation in (
        (torch, "_scaled_mm", _fp8_matmul),
        (torch.nn.functional, "scaled_mm", _public_fp8_matmul),
        (sys.modules.get("comfy_kitchen"), "scaled_mm_nvfp4", None),
    ):
        if host.get("fp8") and (matmul := getattr(module, name, None)):
            setattr(module, name, as_memory_error(emulation if emulation and "fp8" in lacking else matmul))
    return lacking - {"fp8"}


def kernel_formats(network: Any) -> set[str]:
    """Returns the formats, other than fp8, that this network's modules hand to a matmul kernel of their own."""
    native = (module for module in network.modules() if not getattr(module, "_full_precision_mm", True))
    return {form for module in native if (form := getattr(module, "quant_format", None)) and "float8" not in form}


def _fp8_matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
    **_: Any,
) -> Tensor:
    """Emulates `torch._scaled_mm` where it is missing. Half precision holds fp8 exactly; the sum is rounded once."""
    if a.shape[1] % 16 or b.shape[1] % 16:  # the kernel refuses these, and ComfyUI then takes another way
        raise RuntimeError("An fp8 matmul needs sizes that are multiples of 16.")
    scale, a, b, kept = (scale_a * scale_b).item(), a.to(out_dtype), b.to(out_dtype), backend_flags.read()
    backend_flags.apply(_FP32_SUMS)
    try:
        return torch.addmm(a.new_zeros(1) if bias is None else bias.to(out_dtype), a, b, alpha=scale)
    finally:
        backend_flags.apply(kept)


def _public_fp8_matmul(
    a: Tensor, b: Tensor, *, scale_a: Tensor, scale_b: Tensor, output_dtype: torch.dtype, **more: Any
) -> Tensor:
    """Emulates `torch.nn.functional.scaled_mm`, the public form of the fp8 matmul since torch 2.10."""
    return _fp8_matmul(a, b, scale_a, scale_b, more.get("bias"), output_dtype)
