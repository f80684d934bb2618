"""SparSP for ComfyUI."""

from typing import Any

WEB_DIRECTORY = "./web"


def comfy_entrypoint() -> Any:
    import importlib
    import sys
    from pathlib import Path

    # Last on the path, or this pack's nodes/ would hide ComfyUI's module of that name.
    sys.path.append(str(Path(__file__).resolve().parent))
    importlib.import_module("sparsp_core.bootstrap").remember_user_mask()
    importlib.import_module("sparsp_core.patches.snapshot")
    return importlib.import_module(".nodes.extension", __name__).SparSP()
