"""ComfyUI's upscale and interpolation models: how they travel to a worker, and how their stock nodes are called."""

import contextlib
import copy
import importlib
import io
from typing import Any

import cloudpickle
import comfy.model_management as memory
import comfy.model_patcher
import comfy.utils
import torch
from torch import Tensor

_MOST_CARDS = 16


def pack(model: Any) -> Tensor:
    """Returns a model as bytes, without the patcher that ties it to this process."""
    if isinstance(model, comfy.model_patcher.ModelPatcher):
        model = model.model
    elif hasattr(model, "patcher"):
        (model := copy.copy(model)).patcher = None
    torch.save(model, data := io.BytesIO(), pickle_module=cloudpickle)
    return torch.frombuffer(bytearray(data.getbuffer()), dtype=torch.uint8)


def unpack(data: Tensor) -> Any:
    devices = memory.get_torch_device(), memory.unet_offload_device()
    places = {f"cuda:{number}": str(devices[0]) for number in range(_MOST_CARDS)}
    model = torch.load(io.BytesIO(data.numpy().data), map_location=places, weights_only=False)
    if isinstance(model, torch.nn.Module):
        return comfy.model_patcher.ModelPatcher(model, *devices)
    if hasattr(model, "patcher"):
        model.patcher = comfy.model_patcher.ModelPatcher(model.model, *devices)
    return model


def _stock(module: str, node: str, *inputs: Any) -> Tensor:
    kind = getattr(importlib.import_module(f"comfy_extras.{module}"), node)
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar, for every few frames
        return kind.execute(*inputs).args[0].float().cpu()


def resized(model: Any, frames: Tensor, width: int, height: int) -> Tensor:
    """Returns frames as Upscale Image (using Model) gives them, if there is a model, and then at this size."""
    if model is not None:
        frames = _stock("nodes_upscale_model", "ImageUpscaleWithModel", model, frames)
    if frames.shape[1:3] == (height, width):
        return frames
    method = "bicubic" if width > frames.shape[2] else "area"
    return (
        comfy.utils.common_upscale(frames.movedim(-1, 1), width, height, method, "disabled").movedim(1, -1).clamp(0, 1)
    )


def interpolated(model: Any, frames: Tensor, multiplier: int) -> Tensor:
    """Returns each frame but the last, followed by those between it and the next."""
    return _stock("nodes_frame_interpolation", "FrameInterpolate", model, frames, multiplier)[:-1]


OPERATIONS: dict[str, Any] = {"resized": resized, "interpolated": interpolated}
