"""The dense attention that model calls will use, for timing: ComfyUI's own, or a workflow's override around it."""

import dataclasses
import hashlib
import logging
from typing import Any

import comfy.ldm.modules.attention
import torch
from torch import Tensor

from sparsp_core.attention.autotune import Run, against_dense
from sparsp_core.attention.benchmark import bounded
from sparsp_core.attention.kernels.checks import random_qkv
from sparsp_core.models.adapter import OVERRIDE
from sparsp_core.pool.model_requests import TimeOverride

_CPU_TOKENS = 2048


@dataclasses.dataclass(frozen=True)
class DenseAttention:
    name: str = ""
    override: Any = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        assert bias is None
        options = {"sigmas": torch.tensor([0.5])} | ({OVERRIDE: self.override} if self.override else {})
        shapes = {"skip_reshape": True, "skip_output_reshape": True}
        attend = comfy.ldm.modules.attention.optimized_attention
        return attend(q[None], k[None], v[None], len(q), **shapes, transformer_options=options)[0]


def time_override(request: TimeOverride, device: torch.device) -> tuple[DenseAttention, float]:
    """Returns an override and its speed-up over ComfyUI's attention, or the latter and 1 if it needs a model call."""
    from sparsp_core.patches import pickles

    data, own = request.data.numpy().tobytes(), DenseAttention()
    name = f"{request.name} ({hashlib.sha256(data).hexdigest()[:8]})"
    grid, heads = bounded(request.grid, request.heads, request.width, request.dtype)
    tokens, heads = (min(grid.tokens, _CPU_TOKENS), 1) if device.type == "cpu" else (grid.tokens, heads)

    def ways() -> tuple[Tensor, Run, Run]:
        q, k, v = random_qkv(tokens, heads, request.width, device, request.dtype)
        return q, lambda: own(q, k, v, None), lambda: patched(q, k, v, None)

    try:
        tensors = {number: t.to(device) if on_card else t for number, (t, on_card) in request.tensors.items()}
        patched = DenseAttention(name, pickles.load(data, {"": None}, tensors, device).options[OVERRIDE])
        subject = f"{name} for {tokens} tokens, {heads} heads of {request.width}, {request.dtype},"
        timing = against_dense(subject, device, ways, on_disk=False)  # the name holds only in this process
    except Exception as error:  # validation will tell whether it works in a model
        logging.info("The attention override could not be timed: %r", error)
        return own, 1.0
    return patched, 1 / timing.ratio
