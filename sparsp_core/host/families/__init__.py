"""One adapter for each family of models. The engine knows models only through them."""

from typing import Any

from sparsp_core.errors import InputError
from sparsp_core.host.families.base import Family
from sparsp_core.host.families.hunyuan import Hunyuan
from sparsp_core.host.families.ltx import Ltx, LtxWithAudio
from sparsp_core.host.families.minimax import MiniMax
from sparsp_core.host.families.wan import Vace, Wan

FAMILIES = {name: kind() for kind in (Wan, Vace, Ltx, LtxWithAudio, Hunyuan, MiniMax) for name in kind.classes}


def family_of(model: Any, socket: str = "model") -> Family:
    kind = type(model)
    if kind.__module__ != "comfy.model_base" or kind.__name__ not in FAMILIES:
        raise InputError(
            f"{socket} is a {kind.__name__}, which SparSP does not support. Use a stock sampler for it, or connect "
            f"one of these: {', '.join(FAMILIES)}."
        )
    return FAMILIES[kind.__name__]
