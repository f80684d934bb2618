"""Each family through SparSP Model on two workers, against stock on one. It needs ComfyUI 0.33 or newer."""

import argparse
import functools
import json
import multiprocessing
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import Results, interleaved, speed_up, spread, timed, times_of_workers
from testkit import in_process, random_models
from testkit.in_process import node

LAYERS, STEPS = 10, 4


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


@functools.cache
def _inputs(name: str) -> dict[str, Any]:
    case, model = cases()[name], node("UNETLoader", unet_name=f"{name}.safetensors")
    pooled = None if name == "HunyuanVideo 1.5" else torch.randn(1, 768)
    values = {"pooled_output": pooled, "attention_mask": torch.ones(1, 24).long(), **case.values}
    prompts = {key: [[torch.randn(1, 24, case.width), values]] for key in ("positive", "negative")}
    return {"model": model, **prompts, "latent_image": {"samples": case.latent}, "steps": STEPS, "cfg": 1.0}


def _sample(name: str, **changes: Any) -> None:
    node("KSampler", **_inputs(name) | changes)


def compare(name: str, twin: Executor, repeats: int) -> dict[str, Any]:
    """The ceiling is this process and its `twin` running stock at once."""
    from sparsp_core.ui import progress

    def both(**changes: Any) -> None:
        other = twin.submit(_sample, name, **changes)
        _sample(name, **changes)
        other.result()

    pooled = node("SparSPModel", model=_inputs(name)["model"], pool=node("SparSPPool", devices="cpu,cpu"))
    both(steps=1)
    _sample(name, steps=1, model=pooled)
    runs = {
        "stock": lambda: timed(lambda: _sample(name)),
        "pool": lambda: timed(lambda: _sample(name, model=pooled)),
        "ceiling": lambda: timed(both) / 2,
    }
    seconds = interleaved(runs, repeats)
    return {
        **{key: speed_up(seconds["stock"], seconds[key]) for key in ("pool", "ceiling")},
        "of_ceiling": speed_up(seconds["ceiling"], seconds["pool"]),
        "pool_seconds": spread(seconds["pool"]),
        "workers": times_of_workers(progress.runs[""].state["report"]),
    }


def speed(base: Path, results: Results, names: Sequence[str], repeats: int) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), in_process.start, (base,)) as twin:
        for name, case in cases().items():
            if not names or name in names:
                weights, config = case.make()
                random_models.save(weights, base / "models" / "diffusion_models" / f"{name}.safetensors", config)
                results.add(name, **compare(name, twin, repeats))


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
