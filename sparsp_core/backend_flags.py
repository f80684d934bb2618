"""Torch's process-wide back-end flags. Nodes set them in ComfyUI's process, and they are sent on to the workers."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.backends import cuda, cudnn

_Flag = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: Any, name: str) -> _Flag:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


_FLAGS: dict[str, _Flag] = {
    "fp16_accumulation": _attribute(cuda.matmul, "allow_fp16_accumulation"),
    "fp16_reduction": _attribute(cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    "bf16_reduction": _attribute(cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    "fp32_matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "cudnn_tf32": _attribute(cudnn, "allow_tf32"),
    "flash_sdpa": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "efficient_sdpa": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    "cudnn_sdpa": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    "math_sdpa": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
}


def read() -> dict[str, Any]:
    found = {}
    for name, (get, _) in _FLAGS.items():
        # An older torch lacks some, and a newer one will not say once its other way of setting TF32 was used.
        with contextlib.suppress(AttributeError, RuntimeError):
            found[name] = get()
    return found


def apply(wanted: Mapping[str, Any]) -> None:
    for name, value in read().items():
        if wanted.get(name, value) != value:
            _FLAGS[name][1](wanted[name])
