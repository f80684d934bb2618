"""The Triton kernel, without a GPU: interpreted, and compiled for the cards that people have."""

import os
import subprocess
import sys

import pytest

from scripts.comfyui import ROOT


def test_it_is_right_in_the_interpreter():
    command = [sys.executable, "-m", "tests.core.triton_cases"]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("architecture", [86, 89, 120])
def test_it_compiles_within_a_geforce_cards_shared_memory(architecture, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    import triton
    from triton.backends.compiler import GPUTarget

    from sparsp_core.attention.kernels.triton_kernel import LAUNCH, sparse_attention
    from sparsp_core.attention.mask import PIECE

    kinds = [f"*{dtype}"] * 4 + ["*fp32"] + ["*i32"] * 5 + ["i32"] * 3 + ["fp32", "constexpr", "constexpr"]
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(10)}
    signature = dict(zip(sparse_attention.arg_names, kinds, strict=True))
    source = triton.compiler.ASTSource(sparse_attention, signature, {"width": 128, "piece": PIECE}, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=LAUNCH)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= 99 * 1024
