"""The Triton kernel, without a GPU: interpreted, and compiled for the cards that people have."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from sparsp_core.attention.kernels.checks import random_qkv
from sparsp_core.attention.kernels.choice import triton_kernels
from sparsp_core.attention.mask import Partial, Pooled, TileMask
from sparsp_core.attention.packing import Packing
from testkit.comfyui import ROOT

SHARED_KB = {75: 64, 86: 99, 89: 99, 90: 227, 120: 99}  # the most that one block may have


def test_it_is_right_in_the_interpreter():
    command = [sys.executable, "-m", "tests.core.triton_cases"]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("architecture", SHARED_KB)
def test_each_shape_compiles_once_and_fits_the_cards_shared_memory(architecture, tmp_path, monkeypatch):
    """The launches are the real ones, up to the point where Triton would load the binary."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    card = SimpleNamespace(
        get_current_device=lambda: architecture,
        utils=SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": SHARED_KB[architecture] << 10}),
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    binaries = []

    def compile_only(kernel, grid):
        return lambda *args, **options: binaries.append(kernel.run(*args, grid=grid, warmup=True, **options))

    monkeypatch.setattr(driver, "_active", card)
    monkeypatch.setattr(JITFunction, "__getitem__", compile_only)
    cpu, limit = torch.device("cpu"), SHARED_KB[architecture] << 10
    q, k, v = random_qkv(203, 2, 128, cpu, torch.bfloat16 if architecture in (86, 90) else torch.float16)
    tiles, lone = Packing(torch.tensor([128, 75]), cpu), Packing(torch.tensor([64]), cpu)
    pooled = Pooled(torch.empty(2, 2, 128), torch.empty(2, 2), torch.empty(2, 1, 128))
    assert triton_kernels(cpu, 128, (64, 64)), "sol has the smallest tiles"
    for shape, fused in triton_kernels(cpu, 128, (128, 128)).items():
        binaries.clear()
        fused(q, k, v, TileMask(torch.ones(2, 2, 2).bool(), tiles, tiles, pooled), Partial.nothing(q))
        fused(*[q[:1, :64].contiguous()] * 3, TileMask(torch.ones(1, 1, 1).bool(), lone, lone))
        lister, attention = binaries[:2]
        assert binaries[2:] == [lister, attention]
        assert lister.asm["cubin"]
        assert attention.asm["cubin"]
        assert attention.metadata.shared <= limit, shape
        if architecture > 75:  # the keys are fetched ahead, which needs Triton to know that they are aligned
            assert "cp.async" in attention.asm["ptx"], shape
