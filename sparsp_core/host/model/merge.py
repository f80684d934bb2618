"""Merges LoRAs into one module at a time, with ComfyUI's own arithmetic, rounding as the host's patcher would."""

from collections.abc import Mapping
from typing import Any

import comfy.float
import comfy.lora
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.utils
import torch

from sparsp_core.host.model.loras import PREFIX, Patches, full_name
from sparsp_core.worker.out_of_memory import unswallowed


class Merger:
    """It changes `model`, which must be a twin whose weights lie on `home`. The network computes in `dtype`.

    `kind` is the class of a loader's patcher that merges in its own way.
    """

    def __init__(
        self, model: Any, device: torch.device, home: torch.device, dtype: torch.dtype, kind: Any = None
    ) -> None:
        self._network, self._device, self._dtype = model.diffusion_model, device, dtype
        self._patcher = (kind or comfy.model_patcher.ModelPatcher)(model, device, home)

    @unswallowed()
    def merge(self, name: str, patches: Mapping[str, Patches], at_use: bool) -> None:
        for key, each in patches.items():
            if at_use and key in ("weight", "bias"):
                self._as_at_use(name, key, each)
            else:
                self._patcher.patches = {full_name(name, key): each}
                self._patcher.patch_weight_to_device(full_name(name, key), device_to=self._device)
                self._patcher.backup.clear()

    def _as_at_use(self, name: str, key: str, patches: Patches) -> None:
        """Dynamic VRAM merges in the dtype of the module's input, and seeds its rounding with the module's name."""
        module = self._network.get_submodule(name)
        original = getattr(module, key).to(self._device)
        # A network gives fp32 to the modules that it builds in fp32, unless they are so only because all of it is.
        ordinary = hasattr(module, "factory_kwargs") or (
            isinstance(module, torch.nn.Linear) and self._network.dtype == torch.float32
        )
        dtype = torch.float32 if original.dtype == torch.float32 and not ordinary else self._dtype
        if isinstance(module, comfy.ops.fp8_ops.Linear) and module.weight.dtype == torch.float8_e4m3fn:
            dtype = comfy.model_management.lora_compute_dtype(self._device)
        quantised = hasattr(original, "requantize_from_float")
        wide = original.to(dtype).dequantize() if quantised else original.to(dtype, copy=True)
        wide = comfy.lora.calculate_weight(patches, wide, full_name(name, key), intermediate_dtype=wide.dtype)
        seed = comfy.utils.string_to_seed(PREFIX + name)
        if quantised:
            merged = original.requantize_from_float(wide, scale="recalculate", stochastic_rounding=seed)
        else:
            merged = comfy.float.stochastic_rounding(wide, original.dtype, seed=seed)
        setattr(module, key, torch.nn.Parameter(merged, requires_grad=False))
