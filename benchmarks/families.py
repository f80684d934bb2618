"""Each family through SparSP Model on two workers, against stock on one. It needs ComfyUI 0.33 or newer."""

import argparse
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import Results, interleaved, speed_up, timed
from scripts import in_process, random_models
from scripts.in_process import node

LAYERS = 10


def _with_audio(video: torch.Tensor, audio: torch.Tensor) -> Any:
    from comfy.nested_tensor import NestedTensor

    return NestedTensor((video, audio))


def cases() -> dict[str, tuple[Any, Any, int, Any]]:
    """Weights, config, the prompt's width and a latent of about 2,500 tokens."""
    zeros = torch.zeros
    return {
        "Wan": (random_models.wan(2, LAYERS, ffn_dim=704), None, 4096, zeros(1, 16, 13, 28, 28)),
        "LTX-Video": (*random_models.ltx(layers=LAYERS), 64, zeros(1, 128, 13, 14, 14)),
        "HunyuanVideo": (
            random_models.hunyuan(2, (LAYERS // 3, LAYERS - LAYERS // 3)),
            None,
            64,
            zeros(1, 16, 13, 28, 28),
        ),
        "LTX-2": (
            *random_models.ltx(audio=True, layers=LAYERS),
            128,
            _with_audio(zeros(1, 128, 13, 14, 14), zeros(1, 8, 24, 16)),
        ),
        "MiniMax H3": (
            random_models.minimax(2, LAYERS),
            None,
            64,
            _with_audio(zeros(1, 24, 13, 28, 28), zeros(1, 32, 2, 12)),
        ),
    }


@torch.inference_mode()
def ltx_stream(base: Path, results: Results) -> None:
    """Streamed frames against the whole decode, for a random decoder with the released one's five layers a scale."""
    import comfy.sd

    from sparsp_core.host.decode.decoders import OverlappedDecoder
    from sparsp_core.host.families.ltx import Ltx

    weights, config = random_models.ltx_vae(layers=5)
    vae, video = comfy.sd.VAE(weights, metadata={"config": json.dumps(config)}), Ltx().long_video("LTXV")
    assert video
    decoder, latents = OverlappedDecoder(vae, video), torch.randn(1, 128, 40, 2, 2, generator=torch.manual_seed(0))
    for index, block in enumerate(latents.split(10, 2)):
        decoder.push(block, last=index == 3)
    whole = vae.decode(latents)
    miss = torch.cat(decoder.take(), 1) / 255 - whole
    decibels = -10 * float(miss.square().mean().log10())
    results.add("LTX stream", relative_error=round(float(miss.norm() / whole.norm()), 4), psnr=round(decibels, 1))


def speed(base: Path, results: Results) -> None:
    for name, (weights, config, width, latent) in cases().items():
        random_models.save(weights, base / "models" / "diffusion_models" / f"{name}.safetensors", config)
        model = node("UNETLoader", unet_name=f"{name}.safetensors")
        prompt = [
            [
                torch.randn(1, 24, width),
                {"pooled_output": torch.randn(1, 768), "attention_mask": torch.ones(1, 24).long()},
            ]
        ]
        inputs = {"positive": prompt, "negative": prompt, "latent_image": {"samples": latent}, "steps": 2, "cfg": 1.0}
        models = {"stock": model, "pool": node("SparSPModel", model=model, pool=node("SparSPPool", devices="cpu,cpu"))}
        node("KSampler", **inputs | {"steps": 1}, model=models["pool"])
        runs = {
            key: functools.partial(timed, functools.partial(node, "KSampler", **inputs, model=each))
            for key, each in models.items()
        }
        seconds = interleaved(dict(runs), 5)
        results.add(name, pool=speed_up(seconds["stock"], seconds["pool"]))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, ltx_stream)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=parts, default=list(parts))
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        in_process.start(Path(folder))
        for row in rows:
            parts[row](Path(folder), Results("families"))
