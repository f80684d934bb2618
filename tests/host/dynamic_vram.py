"""ComfyUI's own dynamic VRAM on a CPU: its loader, patcher and casts, with only the native library replaced."""

import ctypes
import mmap
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from testkit.in_process import node
from tests.host.kit import as_if_stock, by_device

_CARD = torch.device("cpu", 0)  # unequal to the device of the weights, so each module takes the way to a card


class _Mapping:
    def __init__(self, path):
        with Path(path).open("rb") as file:
            self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def get(self):
        return ctypes.addressof(ctypes.c_char.from_buffer(self._content))

    def get_file_handle(self):
        return self


def _stage(modules, *_):
    """What the library does for a module that will stay on the card."""
    from comfy import memory_management as memory

    for module in modules:
        tensors = [module.weight, module.bias]
        geometry = memory.tensors_to_geometries(tensors)
        staged = torch.empty(memory.vram_aligned_size(tensors), dtype=torch.uint8)
        for view, tensor in zip(memory.interpret_gathered_like(tensors, staged), tensors, strict=True):
            if tensor is not None:
                view.copy_(tensor)
        module._prefetch = {
            "signature": 1,
            "resident": module._v_signature is not None,
            "xfer_dest": staged,
            "cast_dest": None,
            "cast_geometry": geometry,
            "needs_cast": any(t is not None and t.dtype != g.dtype for t, g in zip(tensors, geometry, strict=True)),
        }


def switch_on(patch):
    if by_device(False, True):
        pytest.skip("on a card, dynamic VRAM needs a real driver")
    import comfy.memory_management
    import comfy.model_management
    import comfy.model_patcher
    import comfy.ops
    import comfy_aimdo.model_mmap
    import comfy_aimdo.model_vbar

    class Patcher(comfy.model_patcher.ModelPatcherDynamic):
        def __new__(cls, *_, **__):
            return object.__new__(cls)

        def register_load_device(self, device):
            self.model.dynamic_pins[device] = defaultdict(lambda: True)

        def partially_unload_ram(self, *_, **__):
            return 0

        def partially_unload(self, *_, **__):
            return self.restore_loaded_backups()

        def loaded_ram_size(self):
            return 0

    cast = comfy.ops.cast_bias_weight

    def cast_on_card(module, input=None, **options):
        if not hasattr(module, "weight_lowvram_function"):  # the patcher has put it on the card already
            return cast(module, input, **options)
        module._v = None
        with patch.context() as inner:
            inner.setattr(comfy.model_management, "is_device_cpu", lambda _: False)
            return cast(module, input, **{**options, "device": _CARD})

    patch.setattr(comfy.memory_management, "aimdo_enabled", True)
    patch.setattr(comfy.model_patcher, "CoreModelPatcher", Patcher)
    patch.setattr(comfy.ops, "cast_bias_weight", cast_on_card)
    patch.setattr(comfy.ops, "cast_modules_with_vbar", _stage)
    patch.setattr(comfy_aimdo.model_mmap, "ModelMMAP", _Mapping)
    patch.setattr(comfy_aimdo.model_vbar, "vbar_unpin", lambda _: None)
    as_if_stock(patch)


def resident(inputs):
    """Stock's latents once its weights are on the card. At their first use, it has not rounded them yet."""
    node("KSampler", **inputs)
    return node("KSampler", **inputs)["samples"]
