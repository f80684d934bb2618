"""Builds a worker's share of a model from the host's classes, and points its modules at their weights."""

import itertools
from typing import Any

import comfy.ops
import comfy.supported_models
import torch

from sparsp_core.host import sides
from sparsp_core.host.families import family_of
from sparsp_core.host.model import gguf, twins, weights
from sparsp_core.host.runner.adapter_trial import TriedStage
from sparsp_core.host.runner.whole_stage import WholeStage
from sparsp_core.transport.master import Modules


def load(module: Any, state: dict[str, Any]) -> None:
    """Give a module these very tensors, not copies of them."""
    if hasattr(module, "factory_kwargs"):  # a quantised module loads to this device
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


def _side(name: str, shape: dict[str, Any], quantised_as: torch.dtype | None) -> Any:
    plain = quantised_as is None
    operations = comfy.ops.manual_cast if plain else comfy.ops.mixed_precision_ops({"mixed_ops": True}, quantised_as)
    common = {"operations": operations, "dtype": quantised_as, "device": torch.device("meta")}
    return sides.kind_of(name).build(shape, **common).requires_grad_(False)


class Share:
    """It is built on the meta device, so it takes no memory of its own. `blank` is a twin with every layer."""

    def __init__(self, blueprint: dict[str, Any], layers: range, dynamic: bool, device: torch.device) -> None:
        config = getattr(comfy.supported_models, blueprint["config"])(blueprint["unet_config"])
        vars(config).update(blueprint["attributes"], unet_config=blueprint["unet_config"])
        self._gguf = blueprint["gguf"] and gguf.Pack(**blueprint["gguf"])
        if self._gguf:
            config.custom_operations = self._gguf.operations()
        model = config.get_model({}, "", device=torch.device("meta")).requires_grad_(False)
        network, family = model.diffusion_model, family_of(model, blueprint.get("adapter"))
        own = list(filter(twins.can_cast, network.modules()))
        if grafts := blueprint.get("sides"):
            network.sides = torch.nn.ModuleDict({name: _side(name, *how) for name, how in grafts.items()})
        self.blank = twins.shallow(model, deep=True)
        self._parts = weights.parts(network, sides.layers_of(family, network))
        for module in own:  # as the host's patcher leaves them
            module.comfy_force_cast_weights = blueprint["force_cast"] and not dynamic
            module.comfy_cast_weights |= blueprint["force_cast"] or dynamic
        for module in self._parts[-1].values() if device.type != "cpu" else ():
            module.comfy_cast_weights = True  # their weights may be left in RAM
        self.stage = (TriedStage if family.classes else WholeStage)(network, family, layers)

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
