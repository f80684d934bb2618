"""Nodes that most workflows have."""

from typing import Any

from scripts.workflows.sheet import Sheet
from testkit.graph import Output

PROMPT = "A small sailing boat crosses a calm lake at dawn. Mist drifts over the water as the camera follows the boat."
_NEGATIVE = "blurry, overexposed, still picture, subtitles, watermark, distorted"


def loader(s: Sheet, kind: str, widget: str, file: str, title: str = "", **more: Any) -> Output:
    return s.add(kind, title, **{widget: f"{file}.safetensors"}, **more)


def minimax_h3_files(s: Sheet, kind: str = "fl2va") -> tuple[Output, Output, Output, Output]:
    s.group("Models")
    model = loader(s, "UNETLoader", "unet_name", f"minimax_h3_{kind}_pruned_int8_convrot")
    clip = loader(s, "CLIPLoader", "clip_name", "qwen3vl_32b_minimax_h3_nvfp4_awq", type="minimax")
    vae, audio_vae = (
        loader(s, "VAELoader", "vae_name", f"minimax_h3_{name}") for name in ("video_vae_fp16", "audio_vae_fp32")
    )
    return model, clip, vae, audio_vae


def prompt_pair(s: Sheet, clip: Output, text: str = PROMPT, negative: str = _NEGATIVE) -> dict[str, Output]:
    s.group("What to make")
    positive = s.add("CLIPTextEncode", "Prompt", clip=clip, text=text)
    return {"positive": positive, "negative": s.add("CLIPTextEncode", "Negative prompt", clip=clip, text=negative)}


def save(s: Sheet, frames: Output, audio: Output | None = None, fps: int = 24) -> None:
    video = s.add("CreateVideo", images=frames, audio=audio, fps=fps)
    s.add("SaveVideo", video=video, filename_prefix=f"video/{s.name}")
