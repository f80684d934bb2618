"""Makes ComfyUI importable in a process that is not its server."""

import contextlib
import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

# These choose a card or an allocator for the server's own process; a worker is given its card.
_SERVER_ONLY = {"cuda_device", "default_device", "cpu", "gpu_only", "highvram"}
_MASK, _USERS_MASK = "CUDA_VISIBLE_DEVICES", "SPARSP_USERS_MASK"


def server_setup() -> tuple[str, dict[str, Any]]:
    """Returns the running ComfyUI's folder, and the flags that a worker must share to compute as it does."""
    import comfy.cli_args

    args = comfy.cli_args.args
    flags: dict[str, Any] = {
        name: value
        for name, value in vars(args).items()
        if name not in _SERVER_ONLY and type(value) in (bool, int, float, str)
    }
    # Some loaders add a plain string, which ComfyUI does not take for the feature of that name.
    flags["fast"] = sorted(feature.value for feature in comfy.cli_args.PerformanceFeature if feature in args.fast)
    return str(Path(comfy.cli_args.__file__).resolve().parent.parent), flags


def import_comfy(folder: str, flags: Mapping[str, Any]) -> None:
    """Puts ComfyUI on the path and sets its flags. This must come first, because its modules read them on import."""
    sys.path.insert(0, folder)
    import comfy.cli_args

    vars(comfy.cli_args.args).update(flags)
    comfy.cli_args.args.fast = {comfy.cli_args.PerformanceFeature(name) for name in flags.get("fast", ())}


def _set_by_comfyui(mask: str) -> bool:
    """Whether ComfyUI set this CUDA_VISIBLE_DEVICES. A user's was already there in whatever started ComfyUI."""
    if os.environ.get(_USERS_MASK) == mask:
        return False
    with contextlib.suppress(psutil.Error):
        own = psutil.Process()
        starter = own.parent()
        while starter and starter.cmdline()[1:] == own.cmdline()[1:]:  # a virtual environment's launcher
            starter = starter.parent()
        # After ComfyUI-Manager's Restart, the starter is the old ComfyUI, which is gone and left its default behind.
        return _MASK not in starter.environ() if starter else mask == "0"
    return False


def user_mask() -> str | None:
    """Returns CUDA_VISIBLE_DEVICES, unless ComfyUI set it: on Windows it hides all cards but one by default."""
    import comfy.cli_args

    args, mask = comfy.cli_args.args, os.environ.get(_MASK)
    if args.cuda_device is not None:
        return None if str(args.cuda_device) == "all" else mask
    if args.default_device is not None:
        return None  # that flag only changes the cards' order
    return None if platform.system() == "Windows" and mask is not None and _set_by_comfyui(mask) else mask


def remember_user_mask() -> None:
    """Records in the environment that CUDA_VISIBLE_DEVICES is the user's, which a restarted ComfyUI could not tell."""
    if platform.system() == "Windows" and (mask := user_mask()) is not None:
        os.environ[_USERS_MASK] = mask
