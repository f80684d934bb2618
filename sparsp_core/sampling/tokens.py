"""How many tokens a window's model call has beside its picture: references, guides, poses, and H3's text and sound."""

from typing import Any

import torch
from torch import Tensor

from sparsp_core.blocks.streams import Streams
from sparsp_core.models.adapter import Args
from sparsp_core.planner.windows import Plan, Window
from sparsp_core.planner.work import ExtraTokens
from sparsp_core.sampling.conditioning import Cutter
from sparsp_core.sampling.guides import KEYFRAMES, AppendedGuides
from sparsp_core.sampling.references import REFERENCES
from sparsp_core.sampling.request import VideoRequest

_COUNTED = (KEYFRAMES, REFERENCES, "reference_latents", "pose_video_latent", "reference_motion")


def _blank(*shape: int) -> Tensor:
    return torch.zeros(()).expand(shape)


def _inputs(parts: list[Tensor], text: Tensor, values: dict[str, Any]) -> Args:
    """Conditioning under the names that a model call has for it."""
    entries = [*(values.get(KEYFRAMES) or ()), *(values.get(REFERENCES) or ())]
    pictures, sounds = ([e[key] for e in entries if e.get(key) is not None] for key in ("latent", "audio_latent"))
    given = values.get("reference_latents")
    return {
        "x": parts,
        "context": text,
        "minimax_payload": {"cond_video_latents": pictures, "cond_audio_latents": sounds},
        "reference_latent": _blank(1, 1, sum(r.shape[2] for r in given), *given[-1].shape[3:]) if given else None,
        "pose_latents": values.get("pose_video_latent"),
        "reference_motion": values.get("reference_motion"),
    }


def count(
    request: VideoRequest, plan: Plan, streams: Streams, guides: AppendedGuides | None, area: int
) -> tuple[ExtraTokens, ...]:
    """Counts each window's extra tokens, for the prompt that has the most. `area` is the tokens in a latent."""
    model, row = request.experts[0].model, streams.rows(streams.cut(request.parts, [0]), [0])
    rows = _blank(*row.shape[:2], request.samples.shape[2], *row.shape[3:])
    cutter = Cutter(request, plan, request.video.fps, streams, rows, guides)
    prompts = [
        (text, {key: values[key] for key in _COUNTED if key in values})
        for prompt in request.prompts
        for text, values in prompt
    ]

    def of(window: Window) -> ExtraTokens:
        parts = [request.samples, *streams.sound(request.parts[1:], window.latents)]
        calls = (_inputs(parts, text, cutter.values(values, window)) for text, values in prompts)
        further = max(map(model.adapter.further_tokens, calls))
        divided = further if model.dense else 0
        guiding = len(guides.chosen(window)) if guides else request.appended
        return ExtraTokens(divided, further - divided + guiding * area)

    return tuple(map(of, plan.windows))
