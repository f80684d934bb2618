"""The operators in which a card differs from a CPU. They take and give tensors in RAM.

The pack's probes of a card's speed would take a CPU minutes. Work of their size is only timed, and gives zeros.
"""

import math
import mmap
import time

import torch

from tests.simulated_card import memory
from tests.simulated_card.process import CARD

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_PROBE_FLOPS, _PROBE_VALUES = 2e10, 1 << 25
_SLOWER = 20  # than the real card, so that a probe's time is not the simulation's own
_FLOPS_PER_VALUE = 700  # the time of one elementwise operator


def _only_timed(flops, shape, dtype):
    time.sleep(_SLOWER * flops / CARD.facts.flops)
    return torch.frombuffer(mmap.mmap(-1, math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def _rounded_once(op):
    """Tensor cores sum half precision in fp32. Here it is fp64, so that no result depends on the CPU's tiling."""

    def widened(value):
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    def run(*args, **options):
        if (dtype := args[0].dtype) not in _HALVES:
            return op(*args, **options)
        if others := {arg.dtype for arg in args if torch.is_tensor(arg)} - {dtype, torch.bool}:
            raise RuntimeError(f"{op} expected every input to be {dtype}, but got {others.pop()}")
        return op(*map(widened, args), **{name: widened(value) for name, value in options.items()}).to(dtype)

    return run


_mm, _convolution, _sdpa = map(
    _rounded_once, (aten.mm.default, aten.convolution.default, aten.scaled_dot_product_attention.default)
)


def _matmul(a, b):
    flops = 2 * a.numel() * b.shape[1]
    return _mm(a, b) if flops < _PROBE_FLOPS else _only_timed(flops, (len(a), b.shape[1]), a.dtype)


def _attention(q, k, *args, **options):
    flops = 4 * q.numel() * k.shape[-2]
    return _sdpa(q, k, *args, **options) if flops < _PROBE_FLOPS else _only_timed(flops, q.shape, q.dtype)


def _elementwise(op):
    def run(x, *args, **options):
        if x.dtype not in _HALVES or x.numel() < _PROBE_VALUES:
            return op(x, *args, **options)
        zeros = _only_timed(_FLOPS_PER_VALUE * x.numel(), x.shape, x.dtype)
        return x.zero_() if op is aten.normal_.default else zeros

    return run


def takes_fused_attention(params, debug=False):
    """The test of both flash attention and cuDNN's."""
    return params.query.dtype in _HALVES and CARD.facts.capability >= (8, 0)


def _attention_with_lse(kind):
    def run(q, k, v, *rest, scale=None):
        bias = rest[0] if rest and kind != "flash" else None
        if kind != "efficient" and (q.dtype not in _HALVES or CARD.facts.capability < (8, 0)):
            raise RuntimeError(f"{kind} attention needs half precision and an Ampere card")
        if any(x.stride(-1) != 1 or x.dtype != q.dtype for x in (q, k, v, *[bias] * (bias is not None))):
            raise RuntimeError(f"{kind} attention needs one dtype and a contiguous last dimension")
        if bias is not None and any(s % 8 and n > 1 for s, n in zip(bias.stride()[:-1], bias.shape, strict=False)):
            raise RuntimeError("attn_bias is not correctly aligned")
        if (flops := 4 * q.numel() * k.shape[2]) < _PROBE_FLOPS:
            wide = (x.double() for x in (q, k, v))
            mask = None if bias is None else bias.double()
            out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*wide, attn_mask=mask, scale=scale)
            lse = lse.float()
        else:
            out, lse = _only_timed(flops, q.shape, q.dtype), torch.zeros(q.shape[:3])
        out, nothing = out.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2), torch.empty(0)
        if kind == "efficient":
            return out, torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=math.inf), nothing, nothing
        lse = lse.contiguous()[..., None] if kind == "cudnn" else lse.contiguous()
        return out, lse, nothing, nothing, q.shape[2], k.shape[2], nothing, nothing, nothing

    return run


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    if CARD.facts.capability < (8, 9):
        raise RuntimeError("torch._scaled_mm is only supported on CUDA devices with compute capability >= 8.9")
    if a.shape[1] % 16 or b.shape[1] % 16:
        raise RuntimeError("torch._scaled_mm needs sizes that are multiples of 16")
    if scale_a.dtype != torch.float32:
        raise RuntimeError("The simulated card has no matmul with block scales")
    return (a.double() @ b.double() * (scale_a * scale_b) + (0 if bias is None else bias)).to(out_dtype or a.dtype)


def _cudnn_convolution(x, weight, padding, stride, dilation, groups, *_):
    return _convolution(x, weight, None, stride, padding, dilation, False, [0] * len(padding), groups)


def _empty(op):
    def run(*args, **options):
        dtype = options.get("dtype") or torch.get_default_dtype()
        if (size := math.prod(args[0]) * dtype.itemsize) > CARD.total_bytes:  # the CPU would refuse it first
            memory.check_room(size)
        return memory.mark_unwritten(op(*args, **options))

    return run


OPERATORS = {
    "mm": _matmul,
    "addmm": _rounded_once(aten.addmm.default),
    "bmm": _rounded_once(aten.bmm.default),
    "_scaled_mm": _scaled_mm,
    "convolution": _convolution,
    "cudnn_convolution": _cudnn_convolution,
    "scaled_dot_product_attention": _attention,
    **{f"_scaled_dot_product_{kind}_attention": _attention_with_lse(kind) for kind in ("flash", "efficient", "cudnn")},
    **{name: _elementwise(getattr(aten, name).default) for name in ("normal_", "layer_norm", "addcmul", "gelu")},
    # These two would choose a kernel that only a card has.
    "rms_norm": aten.rms_norm.default,
    "batch_norm": aten.batch_norm.default,
    "empty.memory_format": _empty(aten.empty.memory_format),
    "empty_strided": _empty(aten.empty_strided.default),
}
