"""The dense attention that jobs will use, for timing: ComfyUI's own, or a workflow's override around it."""

import dataclasses
import functools
import hashlib
import logging
from typing import Any

import comfy.ldm.modules.attention
import torch
from torch import Tensor

from sparsp_core.attention.kernels.checks import made_up
from sparsp_core.attention.race import bounded
from sparsp_core.host.model.parcel import OVERRIDE
from sparsp_core.host.runner.requests import TimeOverride
from sparsp_core.timing import best_time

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


_gains: dict[Any, float] = {}


def timed(request: TimeOverride, device: torch.device) -> tuple[DenseAttention, float]:
    """The override, and how many times as fast as ComfyUI's own it is. One that needs a model's call counts as that."""
    from sparsp_core.host.model import pickles

    data, own = request.data.numpy().tobytes(), DenseAttention()
    name = f"{request.name} ({hashlib.sha256(data).hexdigest()[:8]})"
    grid, heads = bounded(request.grid, request.heads, request.width, request.dtype)
    tokens, heads = (min(grid.tokens, _CPU_TOKENS), 1) if device.type == "cpu" else (grid.tokens, heads)
    try:
        tensors = {number: t.to(device) if on_card else t for number, (t, on_card) in request.tensors.items()}
        patched = DenseAttention(name, pickles.load(data, {"": None}, tensors, device).options[OVERRIDE])
        if (key := (name, tokens, heads, request.width, request.dtype)) not in _gains:
            q, k, v = made_up(tokens, heads, request.width, device, request.dtype)
            after, before = (best_time(functools.partial(f, q, k, v, None), device, 4, 1.0) for f in (patched, own))
            _gains[key] = before / after
    except Exception as error:  # the trial will tell whether it works in a model
        logging.info("The attention override could not be timed: %r", error)
        return own, 1.0
    return patched, _gains[key]
