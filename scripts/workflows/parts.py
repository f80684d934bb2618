"""Nodes that most workflows have."""

from typing import Any

from scripts.graph import Output
from scripts.workflows.sheet import Sheet

PROMPT = "A small sailing boat crosses a calm lake at dawn. Mist drifts over the water as the camera follows the boat."
_NEGATIVE = "blurry, overexposed, still picture, subtitles, watermark, distorted"


def loader(s: Sheet, kind: str, widget: str, file: str, title: str = "", **more: Any) -> Output:
    return s.add(kind, title, **{widget: f"{file}.safetensors"}, **more)


def prompt_pair(s: Sheet, clip: Output, text: str = PROMPT, negative: str = _NEGATIVE) -> dict[str, Output]:
    s.group("What to make")
    positive = s.add("CLIPTextEncode", "Prompt", clip=clip, text=text)
    return {"positive": positive, "negative": s.add("CLIPTextEncode", "Negative prompt", clip=clip, text=negative)}


def save(s: Sheet, frames: Output, audio: Output | None = None, fps: int = 24) -> None:
    video = s.add("CreateVideo", images=frames, audio=audio, fps=fps)
    s.add("SaveVideo", video=video, filename_prefix=f"video/{s.name}")
