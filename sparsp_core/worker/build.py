"""Builds a worker's share of a model from the host's classes, and points its modules at their weights."""

import itertools
from typing import Any

import comfy.ops
import comfy.supported_models
import torch

from sparsp_core import comfy_compat
from sparsp_core.models import registry
from sparsp_core.models.loading import gguf, shallow_copy
from sparsp_core.models.loading import state as weights
from sparsp_core.models.registry import adapter_of
from sparsp_core.weights.shared import Modules
from sparsp_core.worker.stage import Stage, WholeStage


def load(module: Any, state: dict[str, Any]) -> None:
    """Give a module these very tensors, not copies of them."""
    if comfy_compat.is_quantised(module):  # a quantised module loads to this device
        module.factory_kwargs["device"] = state["weight"].device
    if "comfy_quant" in state:
        settings, module._orig_shape = state["comfy_quant"]
        state = {**state, "comfy_quant": torch.frombuffer(bytearray(settings.encode()), dtype=torch.uint8)}
    for key, built in module._parameters.items():
        if built is not None and key in state and built.shape != state[key].shape:  # a LoRA has widened it
            module._parameters[key] = torch.nn.Parameter(state[key], requires_grad=False)
    errors: list[str] = []
    module._load_from_state_dict(dict(state), "", {"assign_to_params_buffers": True}, False, [], [], errors)
    if errors:
        raise RuntimeError("; ".join(errors))


def _controlnet(name: str, shape: dict[str, Any], quantised_as: torch.dtype | None) -> Any:
    plain = quantised_as is None
    operations = comfy.ops.manual_cast if plain else comfy.ops.mixed_precision_ops({"mixed_ops": True}, quantised_as)
    common = {"operations": operations, "dtype": quantised_as, "device": torch.device("meta")}
    return registry.controlnet_kind(name).build(shape, **common).requires_grad_(False)


class Share:
    """A worker's part of a model, built on the meta device to take no memory. `blank` is a replica with every layer."""

    def __init__(self, build_config: dict[str, Any], layers: range, dynamic: bool, device: torch.device) -> None:
        config = getattr(comfy.supported_models, build_config["config"])(build_config["unet_config"])
        vars(config).update(build_config["attributes"], unet_config=build_config["unet_config"])
        self._gguf = build_config["gguf"] and gguf.Pack(**build_config["gguf"])
        if self._gguf:
            config.custom_operations = self._gguf.operations()
        model = config.get_model({}, "", device=torch.device("meta")).requires_grad_(False)
        network, adapter = model.diffusion_model, adapter_of(model, build_config.get("adapter"))
        own = list(filter(comfy_compat.can_cast, network.modules()))
        if controlnets := build_config.get("sides"):
            network.sides = torch.nn.ModuleDict({name: _controlnet(name, *how) for name, how in controlnets.items()})
        self.blank = shallow_copy.shallow(model, deep=True)
        self._parts = weights.parts(network, registry.layers_of(adapter, network))
        for module in own:  # as the host's patcher leaves them
            module.comfy_force_cast_weights = build_config["force_cast"] and not dynamic
            module.comfy_cast_weights |= build_config["force_cast"] or dynamic
        for module in self._parts[-1].values() if device.type != "cpu" else ():
            module.comfy_cast_weights = True  # their weights may be left in RAM
        self.stage = (Stage if adapter.classes else WholeStage)(network, adapter, layers)

    def bind(self, part: int, modules: Modules) -> None:
        for name, state in modules.items():
            (self._gguf.load if self._gguf and not name.startswith("sides.") else load)(self._parts[part][name], state)
        for name, module in self._parts[part].items():
            tensors = itertools.chain(module._parameters.values(), module._buffers.values())
            if any(tensor is not None and tensor.is_meta for tensor in tensors):
                raise RuntimeError(f"The model has weights that were not sent, in {name or 'the network itself'}.")

    def unbind(self, part: int) -> None:
        for name, module in self._parts[part].items():
            blank = self.blank.diffusion_model.get_submodule(name)
            module._parameters, module._buffers = dict(blank._parameters), dict(blank._buffers)
