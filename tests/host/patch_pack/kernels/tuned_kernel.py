"""A library that workers import by themselves. It has a setting, a cache, a fact about its card, and state."""

import os

import torch

GAIN = 1.0
CALLS = 0
POWER = int(os.environ.get("TUNED_KERNEL_POWER", "0"))
_CARD = os.environ.get("CUDA_VISIBLE_DEVICES", "cuda")  # ComfyUI's process and a worker differ in it
_SCALES = {}
_earlier = None


def gain():
    if os.environ.get("CUDA_VISIBLE_DEVICES", "cuda") != _CARD:
        raise RuntimeError("This kernel is for another card.")
    return GAIN * 2**POWER


def attend(stock, q, *args, **kwargs):
    _SCALES.setdefault(q.shape[-1], 1)
    return stock(q * gain() * _SCALES[q.shape[-1]], *args, **kwargs)


def counted():
    global CALLS
    CALLS += 1
    return CALLS


def remembered(x):
    global _earlier
    _earlier = x.mean() if _earlier is None else _earlier
    return _earlier


def quantised(stock, q, *args, **kwargs):
    """Like Sage, it gives sixteen queries one scale."""
    dim = 2 if kwargs.get("skip_reshape") else 1
    blocks = [(each / (step := each.abs().amax((dim, -1), True) / 127)).round() * step for each in q.split(16, dim)]
    return stock(torch.cat(blocks, dim), *args, **kwargs)
