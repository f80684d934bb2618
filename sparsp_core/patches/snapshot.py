"""A snapshot of the globals and classes that ComfyUI's networks can use, taken on import, before any node runs."""

import re
import sys
from collections.abc import Mapping
from typing import Any

_MODULES = re.compile(r"comfy(\.(ldm(\..+)?|ops|quant_ops|rmsnorm))?|torch(\.nn(\.functional|\.modules\.\w+)?)?")


def of_networks(names: Mapping[str, Any]) -> bool:
    """Whether the module with these globals is one that ComfyUI's networks can use."""
    return bool(_MODULES.fullmatch(names.get("__name__") or ""))


def take() -> dict[int, tuple[Any, dict[str, Any]]]:
    modules = [vars(module) for name, module in list(sys.modules.items()) if _MODULES.fullmatch(name)]
    classes = [each for names in modules for each in list(names.values()) if issubclass(type(each), type)]
    return {id(owner): (owner, dict(owner if type(owner) is dict else vars(owner))) for owner in (*modules, *classes)}


AT_START = take()  # by the id of a module's globals or of a class
