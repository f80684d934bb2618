"""One adapter for each family of models. The engine knows models only through them."""

from typing import Any

from sparsp_core.host.families.base import Family
from sparsp_core.host.families.hunyuan import Hunyuan, Hunyuan15
from sparsp_core.host.families.kandinsky import Kandinsky
from sparsp_core.host.families.ltx import Ltx, LtxWithAudio
from sparsp_core.host.families.minimax import MiniMax
from sparsp_core.host.families.unknown import Unknown
from sparsp_core.host.families.wan import Scail, Wan
from sparsp_core.host.families.wan_animate2 import Animate2
from sparsp_core.host.families.wan_between import Animate, Dancer, SoundToVideo, Vace
from sparsp_core.host.families.wan_camera import Camera
from sparsp_core.host.families.wan_humo import Humo

_WANS = (Wan, Vace, Camera, Scail, SoundToVideo, Dancer, Animate, Animate2, Humo)
_OTHERS = (Ltx, LtxWithAudio, Hunyuan, Hunyuan15, MiniMax, Kandinsky)
FAMILIES = {name: kind() for kind in (*_WANS, *_OTHERS) for name in kind.classes}
UNKNOWN = Unknown()


def adapter_name(model: Any) -> str:
    """The nearest of its classes that has an adapter, or "" if there is none."""
    stock = (kind.__name__ for kind in type(model).__mro__ if kind.__module__ == "comfy.model_base")
    return next((name for name in stock if name in FAMILIES), "")


def family_of(model: Any, adapter: str | None = None) -> Family:
    return FAMILIES.get(adapter_name(model) if adapter is None else adapter, UNKNOWN)
