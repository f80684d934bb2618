"""Make ComfyUI importable in a process that is not its server."""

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


def server_setup() -> tuple[str, dict[str, Any]]:
    """The running ComfyUI's folder and the flags that a worker must share to compute as it does."""
    import comfy.cli_args

    args = comfy.cli_args.args
    flags: dict[str, Any] = {
        name: value
        for name, value in vars(args).items()
        if name not in _SERVER_ONLY and type(value) in (bool, int, float, str)
    }
    flags["fast"] = sorted(feature.value for feature in args.fast)
    return str(Path(comfy.cli_args.__file__).resolve().parent.parent), flags


def import_comfy(folder: str, flags: Mapping[str, Any]) -> None:
    """Set ComfyUI's flags. This must come first, because its modules read them on import."""
    sys.path.insert(0, folder)
    import comfy.cli_args

    vars(comfy.cli_args.args).update(flags)
    comfy.cli_args.args.fast = {comfy.cli_args.PerformanceFeature(name) for name in flags.get("fast", ())}


def user_mask() -> str | None:
    """CUDA_VISIBLE_DEVICES, unless it is ComfyUI's own doing: on Windows it hides all cards but one by default."""
    import comfy.cli_args

    args, mask = comfy.cli_args.args, os.environ.get("CUDA_VISIBLE_DEVICES")
    if args.cuda_device is not None:
        return None if str(args.cuda_device) == "all" else mask
    if args.default_device is not None:
        return None  # that flag only changes the cards' order
    if platform.system() == "Windows" and mask is not None:
        with contextlib.suppress(psutil.Error):  # a user's mask was already there in whatever started ComfyUI
            parent = psutil.Process().parent()
            if parent and "CUDA_VISIBLE_DEVICES" not in parent.environ():
                return None
    return mask
