"""Small upscale and interpolation models with random weights, loaded by ComfyUI's own loaders."""

import os
from pathlib import Path
from typing import Any

import torch

from testkit import in_process, random_models


def _loaded(module: str, loader: str, kind: str, weights: dict[str, torch.Tensor]) -> Any:
    import folder_paths

    in_process.load(Path(os.environ["COMFYUI_DIR"], "comfy_extras", f"{module}.py"))
    name = f"random_{sum(map(torch.numel, weights.values()))}.safetensors"
    random_models.save(weights, Path(folder_paths.models_dir, kind, name))
    return in_process.node(loader, model_name=name)


def upscaler_weights(scale: int, width: int, layers: int) -> dict[str, torch.Tensor]:
    """A compact Real-ESRGAN, which adds its network's output to the enlarged picture."""
    from spandrel.architectures.Compact import Compact

    torch.manual_seed(0)
    return dict(Compact(num_feat=width, num_conv=layers, upscale=scale).state_dict())


def upscaler() -> Any:
    return _loaded("nodes_upscale_model", "UpscaleModelLoader", "upscale_models", upscaler_weights(2, 8, 1))


def interpolator() -> Any:
    """A narrow RIFE. It needs ComfyUI 0.33 or newer."""
    from comfy_extras.frame_interpolation_models.ifnet import IFNet

    weights = random_models.randomised(lambda **_: IFNet(channels=(8,) * 5))
    weights = {name: 0.2 * tensor for name, tensor in weights.items()}
    return _loaded("nodes_frame_interpolation", "FrameInterpolationModelLoader", "frame_interpolation", weights)
