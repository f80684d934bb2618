"""How long a 4-step run waits while its patches are carried to two workers and tried there."""

import functools
import tempfile
import time
import types
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.common import Results, spread, timed
from testkit import in_process, random_models
from testkit.in_process import node

LAYERS = 40


def _patched(model: Any) -> Any:
    """An attention override, and a patch on every layer. Neither does any work of its own."""
    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = lambda f, *a, **kw: f(*a, **kw)
    for index, block in enumerate(model.get_model_object("diffusion_model").blocks):
        forward = types.MethodType(lambda ffn, x: type(ffn).forward(ffn, x), block.ffn)
        model.add_object_patch(f"diffusion_model.blocks.{index}.ffn.forward", forward)
    return model


def main(base: Path, repeats: int = 1) -> None:
    in_process.start(base)
    from sparsp_core.engine.patch_sync import PatchSync

    random_models.save(random_models.wan(1, LAYERS, ffn_dim=2000), base / "models/diffusion_models/deep.safetensors")
    patched, pool = (
        _patched(node("UNETLoader", unet_name="deep.safetensors")),
        node("SparSPPool", devices="cpu,cpu", stages=1),
    )
    prompt, items, waits = [[torch.randn(1, 24, 4096), {}]], PatchSync.items, list[float]()

    def sample(model: Any, latents: int) -> None:
        latent = {"samples": torch.zeros(1, 16, latents, 30, 52)}
        node("KSampler", model=model, positive=prompt, negative=prompt, latent_image=latent, steps=4, cfg=1.0)

    def watched(*args: Any, **kwargs: Any) -> Any:
        start, found = time.perf_counter(), items(*args, **kwargs)
        waits[-1] += time.perf_counter() - start
        return found

    sample(node("SparSPModel", model=patched, pool=pool), 1)
    runs = []
    with mock.patch.object(PatchSync, "items", watched):
        for model in (node("SparSPModel", model=patched, pool=pool) for _ in range(repeats)):
            for _ in range(2):
                waits.append(0)
                runs.append(timed(functools.partial(sample, model, 21)))
    shares = [wait / run for wait, run in zip(waits, runs, strict=True)]
    results = Results("patches")
    for name, turn in (("a MODEL's first run", slice(0, None, 2)), ("its next run", slice(1, None, 2))):
        results.add(name, run_seconds=spread(runs[turn]), seconds=spread(waits[turn]), share=spread(shares[turn]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
