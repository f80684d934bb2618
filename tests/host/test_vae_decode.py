"""SparSP VAE Decode against stock VAE Decode."""

import functools

import pytest
import torch

from scripts import random_vaes
from tests.host.kit import node, pool, randn

WIDTHS = {"wan21": 4, "wan22": 8, "ltx": 8, "hunyuan": 32, "hunyuan15": 4, "minimax": 64}
KINDS = [pytest.param(kind, marks=[pytest.mark.newer] * (kind == "minimax")) for kind in WIDTHS]


@functools.cache
def tiny(kind, **more):
    return random_vaes.make(kind, WIDTHS[kind], **more | ({"ch_mult": (1, 1, 2, 2)} if kind == "hunyuan" else {}))


def latents(kind, length, rows, columns=2, batch=1):
    return {"samples": randn(batch, random_vaes.CHANNELS[kind], length, rows, columns)}


def state():
    from sparsp_core.host.ui import live

    return live.runs[""].state


def miss(vae, samples, workers=2):
    """The largest difference from stock in any pixel."""
    torch.manual_seed(5)
    got = node("SparSPVAEDecode", samples=samples, vae=vae, pool=workers and pool(ranks=workers))
    torch.manual_seed(5)
    expected = node("VAEDecode", samples=samples, vae=vae)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert expected.std() > 0.05
    return float((got - expected).abs().max())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("length", "rows", "batch"), [(1, 6, 1), (2, 7, 2), (14, 7, 1)])
def test_three_workers_give_the_frames_of_vae_decode(kind, length, rows, batch):
    assert miss(tiny(kind), latents(kind, length, rows, batch=batch), workers=3) < 1e-4
    assert len(state()["decoders"]) == (2 if kind == "minimax" else 3), state()["text"]
