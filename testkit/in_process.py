"""ComfyUI's nodes and this pack's, called as functions in this process."""

import asyncio
import atexit
import os
import sys
from pathlib import Path
from typing import Any

from sparsp_core.bootstrap import import_comfy
from testkit.comfyui import ROOT

_EXTRAS = (
    "apg cfg context_windows custom_sampler easycache hooks hunyuan latent lt mask model_advanced model_patch rope slg "
    "video torch_compile wan"
)


def start(base: Path, cpu: bool = True, **flags: Any) -> None:
    """Import the ComfyUI in COMFYUI_DIR, with its files under `base`."""
    folder = Path(os.environ["COMFYUI_DIR"])
    (base / "custom_nodes").mkdir(parents=True, exist_ok=True)
    import_comfy(str(folder), {"cpu": cpu, "use_pytorch_cross_attention": True, "base_directory": str(base)} | flags)
    import comfy.utils

    comfy.utils.set_progress_bar_enabled(False)
    for name in _EXTRAS.split():
        load(folder / "comfy_extras" / f"nodes_{name}.py")
    load(ROOT)
    from sparsp_core.engine import pools

    atexit.register(_disarm_finalizers)
    atexit.register(sys.modules["comfy.model_management"].unload_all_models)  # while its modules still exist
    atexit.register(pools.release)


def _disarm_finalizers() -> None:
    """A MODEL that lives to the end would be finalized after Python has emptied ComfyUI's modules, with a traceback."""
    patcher = sys.modules["comfy.model_patcher"].ModelPatcher
    for kind in (patcher, *patcher.__subclasses__()):
        kind.__del__ = lambda _: None


def load(pack: Path) -> None:
    nodes: Any = __import__("nodes")
    if not asyncio.run(nodes.load_custom_node(str(pack))):
        raise RuntimeError(f"ComfyUI could not load {pack}")


def node(name: str, /, **inputs: Any) -> Any:
    """A node's outputs, or its only one. Widgets that are left out have their defaults."""
    import torch

    kind = sys.modules["nodes"].NODE_CLASS_MAPPINGS[name]
    for key, (choices, *rest) in kind.INPUT_TYPES()["required"].items():
        options = rest[0] if rest else {}
        choices = choices if isinstance(choices, list) else options.get("options", [])
        if key not in inputs and ("default" in options or choices):
            inputs[key] = options["default"] if "default" in options else choices[0]
    with torch.inference_mode():
        outputs = getattr(kind(), kind.FUNCTION)(**inputs)
    outputs = getattr(outputs, "args", outputs)
    return outputs[0] if len(outputs) == 1 else outputs
