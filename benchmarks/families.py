"""Each family through SparSP Model on two workers, against stock on one. It needs ComfyUI 0.33 or newer."""

import argparse
import functools
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import Results, interleaved, speed_up, spread, timed, times_of_workers
from testkit import in_process, random_models
from testkit.in_process import node

LAYERS = 10


def _with_audio(video: torch.Tensor, audio: torch.Tensor) -> Any:
    from comfy.nested_tensor import NestedTensor

    return NestedTensor((video, audio))


@dataclass(frozen=True)
class Case:
    """A latent of about 2,500 tokens, the prompt's width, and the model's own conditioning."""

    make: Callable[[], tuple[random_models.Weights, dict[str, Any] | None]]
    width: int
    latent: Any
    values: dict[str, Any] = field(default_factory=dict)


def _wan_variants(video: torch.Tensor) -> dict[str, Case]:
    def case(name: str, latent: torch.Tensor = video, **values: Any) -> Case:
        return Case(functools.partial(random_models.wan_variant, name, 2, LAYERS, ffn_dim=704), 4096, latent, values)

    picture, shorter = torch.randn(1, 16, 1, 28, 28), video[:, :, :12]
    pose = torch.randn(1, 16, 12, 28, 28)
    return {
        "Wan camera": case("camera", camera_conditions=torch.randn(1, 24, 13, 224, 224)),
        "S2V": case("s2v", shorter, audio_embed=torch.randn(1, 25, 1024, 48), reference_latents=[picture]),
        "HuMo": case("humo", shorter, audio_embed=torch.randn(1, 13, 8, 5, 1280), reference_latents=[picture]),
        "Animate": case("animate", pose_video_latent=pose),
        "Animate 2": case("animate2", pose_video_latent=pose),
        "SCAIL-2": case("scail2", shorter, pose_video_latent=pose[..., ::2, ::2], reference_latents=[picture]),
        "Dancer": case("dancer", torch.zeros(1, 16, 13, 24, 32), audio_embed=torch.randn(1, 49, 35), fps=7.5),
    }


def cases() -> dict[str, Case]:
    zeros, video, double = torch.zeros, torch.zeros(1, 16, 13, 28, 28), LAYERS // 3
    return {
        "Wan": Case(lambda: (random_models.wan(2, LAYERS, ffn_dim=704), None), 4096, video),
        "LTX-Video": Case(lambda: random_models.ltx(layers=LAYERS), 64, zeros(1, 128, 13, 14, 14)),
        "HunyuanVideo": Case(lambda: (random_models.hunyuan(2, (double, LAYERS - double)), None), 64, video),
        "HunyuanVideo 1.5": Case(lambda: (random_models.hunyuan15(2, LAYERS), None), 64, zeros(1, 32, 13, 14, 14)),
        "Kandinsky 5": Case(lambda: (random_models.kandinsky(4, LAYERS), None), 3584, video),
        "LTX-2": Case(
            lambda: random_models.ltx(audio=True, layers=LAYERS),
            128,
            _with_audio(zeros(1, 128, 13, 14, 14), zeros(1, 8, 24, 16)),
        ),
        "MiniMax H3": Case(
            lambda: (random_models.minimax(2, LAYERS), None),
            64,
            _with_audio(zeros(1, 24, 13, 28, 28), zeros(1, 32, 2, 12)),
        ),
        **_wan_variants(video),
    }


@torch.inference_mode()
def ltx_stream(base: Path, results: Results) -> None:
    """Streamed frames against the whole decode, for a random decoder with the released one's five layers a scale."""
    import comfy.sd

    from sparsp_core.engine.decoding.streaming import OverlappedDecoder
    from sparsp_core.models.ltx.network import Ltx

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


def speed(base: Path, results: Results, names: Sequence[str], repeats: int) -> None:
    from sparsp_core.ui import progress

    for name, case in cases().items():
        if names and name not in names:
            continue
        weights, config = case.make()
        random_models.save(weights, base / "models" / "diffusion_models" / f"{name}.safetensors", config)
        model = node("UNETLoader", unet_name=f"{name}.safetensors")
        pooled = None if name == "HunyuanVideo 1.5" else torch.randn(1, 768)
        values = {"pooled_output": pooled, "attention_mask": torch.ones(1, 24).long(), **case.values}
        prompt, latent = [[torch.randn(1, 24, case.width), values]], {"samples": case.latent}
        inputs = {"positive": prompt, "negative": prompt, "latent_image": latent, "steps": 2, "cfg": 1.0}
        models = {"stock": model, "pool": node("SparSPModel", model=model, pool=node("SparSPPool", devices="cpu,cpu"))}
        node("KSampler", **inputs | {"steps": 1}, model=models["pool"])
        work = {key: functools.partial(node, "KSampler", **inputs, model=each) for key, each in models.items()}
        seconds = interleaved({key: functools.partial(timed, each) for key, each in work.items()}, repeats)
        figures = {"pool": speed_up(seconds["stock"], seconds["pool"]), "stock_seconds": spread(seconds["stock"])}
        results.add(name, **figures, workers=times_of_workers(progress.runs[""].state["report"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=("speed", "ltx_stream"), default=["speed", "ltx_stream"])
    parser.add_argument("--families", nargs="+", default=(), help="as the table names them (default: all)")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        in_process.start(Path(folder))
        if "speed" in args.rows:
            speed(Path(folder), Results("families"), args.families, args.repeats)
        if "ltx_stream" in args.rows:
            ltx_stream(Path(folder), Results("families"))
