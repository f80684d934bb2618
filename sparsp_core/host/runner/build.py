"""Builds a worker's share of a model from the host's classes, and gives it the weights that arrive."""

import itertools
from typing import Any

import comfy.model_patcher
import comfy.supported_models
import torch

from sparsp_core.host.families import family_of
from sparsp_core.host.model import gguf
from sparsp_core.host.runner.stage import Stage


class Share:
    """It is built on the meta device, so the only memory that it takes is that of the tensors it is given."""

    def __init__(self, blueprint: dict[str, Any], layers: range) -> None:
        config = getattr(comfy.supported_models, blueprint["config"])(blueprint["unet_config"])
        vars(config).update(blueprint["attributes"], unet_config=blueprint["unet_config"])
        self._gguf = blueprint["gguf"] and gguf.Pack(**blueprint["gguf"])
        if self._gguf:
            config.custom_operations = self._gguf.operations()
        self._model = config.get_model({}, "", device=torch.device("meta"))
        self._force_cast = blueprint["force_cast"]
        self.stage = Stage(self._model.diffusion_model, family_of(self._model), layers)
        self.patcher: Any = None

    def add(self, weights: dict[str, dict[str, Any]]) -> None:
        """Load some modules' own tensors, by each module's name."""
        for name, state in weights.items():
            module = self.stage.network.get_submodule(name)
            if self._gguf:
                self._gguf.load(module, state)
                continue
            if hasattr(module, "factory_kwargs"):  # a quantised module loads to this device, and reads JSON on the CPU
                module.factory_kwargs["device"] = state["weight"].device
                state = {key: value.cpu() if key == "comfy_quant" else value for key, value in state.items()}
            errors: list[str] = []
            module._load_from_state_dict(state, "", {"assign_to_params_buffers": True}, False, [], [], errors)
            if errors:
                raise RuntimeError(f"{name}: {'; '.join(errors)}")

    def seal(self, device: torch.device) -> None:
        network = self.stage.network.requires_grad_(False)
        missing = [
            name for name, t in itertools.chain(network.named_parameters(), network.named_buffers()) if t.is_meta
        ]
        if missing:
            raise RuntimeError(f"The model has weights that were not sent: {', '.join(missing[:5])}")
        self._model.device = torch.device("cpu")
        self.patcher = comfy.model_patcher.ModelPatcher(self._model, device, torch.device("cpu"))
        self.patcher.force_cast_weights = self._force_cast
