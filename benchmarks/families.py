"""Each family through SparSP Model on two workers, against stock on one. It needs ComfyUI 0.33 or newer."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import Results, interleaved, speed_up, timed
from scripts import in_process, random_models
from scripts.in_process import node


def _with_audio(video: torch.Tensor, audio: torch.Tensor) -> Any:
    from comfy.nested_tensor import NestedTensor

    return NestedTensor((video, audio))


def cases() -> dict[str, tuple[Any, Any, int, Any]]:
    """Weights, config, the prompt's width and a latent of about 2,500 tokens."""
    zeros = torch.zeros
    return {
        "Wan": (random_models.wan(2, 4, ffn_dim=704), None, 4096, zeros(1, 16, 13, 28, 28)),
        "LTX-Video": (*random_models.ltx(layers=4), 64, zeros(1, 128, 13, 14, 14)),
        "HunyuanVideo": (random_models.hunyuan(2, (2, 2)), None, 64, zeros(1, 16, 13, 28, 28)),
        "LTX-2": (
            *random_models.ltx(audio=True, layers=4),
            128,
            _with_audio(zeros(1, 128, 13, 14, 14), zeros(1, 8, 24, 16)),
        ),
        "MiniMax H3": (
            random_models.minimax(2, 4),
            None,
            64,
            _with_audio(zeros(1, 24, 13, 28, 28), zeros(1, 32, 2, 12)),
        ),
    }


def main(base: Path) -> None:
    in_process.start(base)
    results = Results("families")
    for name, (weights, config, width, latent) in cases().items():
        random_models.save(weights, base / "models" / "diffusion_models" / f"{name}.safetensors", config)
        model = node("UNETLoader", unet_name=f"{name}.safetensors")
        prompt = [
            [
                torch.randn(1, 24, width),
                {"pooled_output": torch.randn(1, 768), "attention_mask": torch.ones(1, 24).long()},
            ]
        ]
        inputs = {"positive": prompt, "negative": prompt, "latent_image": {"samples": latent}, "steps": 4, "cfg": 1.0}
        models = {"stock": model, "pool": node("SparSPModel", model=model, pool=node("SparSPPool", devices="cpu,cpu"))}
        node("KSampler", **inputs | {"steps": 1}, model=models["pool"])
        runs = {
            key: functools.partial(timed, functools.partial(node, "KSampler", **inputs, model=each))
            for key, each in models.items()
        }
        seconds = interleaved(dict(runs), 3)
        results.add(name, pool=speed_up(seconds["stock"], seconds["pool"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
