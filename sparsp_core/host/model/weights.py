"""A model's weights as workers get them: part by part, with LoRAs merged by ComfyUI's own code.

Clones of a MODEL share one module, which may hold another clone's LoRAs at this moment. So all work is done on
a twin of the module that shares its tensors, with the originals put back.
"""

import copy
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.model_management as memory
import comfy.model_patcher
import comfy.supported_models
import comfy.utils
import torch

from sparsp_core.denoise.fingerprint import fingerprint
from sparsp_core.errors import InputError
from sparsp_core.host.families.base import Layer
from sparsp_core.host.model import gguf

_NETWORK = "diffusion_model"
_ATTRIBUTES = ("manual_cast_dtype", "optimizations", "scaled_fp8", "quant_config")
_digests: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
_sizes: "weakref.WeakKeyDictionary[Any, list[int]]" = weakref.WeakKeyDictionary()


def blueprint(patcher: Any, socket: str) -> dict[str, Any]:
    """What a worker builds the model from."""
    config = patcher.model.model_config
    name, custom = type(config).__name__, config.custom_operations
    if getattr(comfy.supported_models, name, None) is not type(config) or (custom and not gguf.describe(custom)):
        what = getattr(custom, "__name__", type(custom).__name__) if custom else name
        raise InputError(f"{socket} comes from a loader with its own code ({what}). Use a stock or GGUF loader.")
    if vars(config).get("layer_quant_config"):
        raise InputError(f"{socket} has mixed-precision weights, which need a newer ComfyUI here. Update ComfyUI.")
    return {
        "config": name,
        "unet_config": config.unet_config,
        "attributes": {key: value for key, value in vars(config).items() if key in _ATTRIBUTES},
        "gguf": gguf.describe(custom),
        "force_cast": patcher.force_cast_weights,
    }


def shallow(module: Any, deep: bool = False) -> Any:
    """A module whose attributes can be replaced without touching the original's; with `deep`, its children's too."""
    twin = copy.copy(module)
    twin._parameters, twin._buffers = dict(module._parameters), dict(module._buffers)
    twin._modules = {name: shallow(m, True) if deep and m is not None else m for name, m in module._modules.items()}
    return twin


def put(root: Any, path: str, value: Any) -> None:
    parent, _, name = path.rpartition(".")
    setattr(root.get_submodule(parent), name, value)


def _unpatched(patcher: Any) -> Any:
    twin = shallow(patcher.model, deep=True)
    for path, original in patcher.object_patches_backup.items():
        put(twin, path, shallow(original, True) if isinstance(original, torch.nn.Module) else original)
    for path, backup in patcher.backup.items():
        comfy.utils.set_attr_param(twin, path, backup.weight)
    for path, buffer in getattr(patcher, "backup_buffers", {}).items():
        put(twin, path, buffer[1] if isinstance(buffer, tuple) else buffer)  # newer hosts keep its module with it
    return twin


def _own(module: Any) -> dict[str, Any]:
    """A module's tensors without its children's."""
    if not module._parameters and not module._buffers:
        return {}  # its state would only be a setting, such as a file's preferred attention, which ranks cannot follow
    if any(gguf.is_quantised(parameter) for parameter in module._parameters.values()):
        return dict(itertools.chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)))
    alone = shallow(module)
    alone._modules = {}
    return alone.state_dict()


def _built_dtype(module: Any, key: str, tensor: torch.Tensor) -> torch.dtype:
    """Under dynamic VRAM the host keeps its file's dtypes, and casts to the network's own on the way to its card."""
    quantised = type(tensor) not in (torch.Tensor, torch.nn.Parameter) or hasattr(module, "factory_kwargs")
    return (not quantised and getattr(module, f"{key}_comfy_model_dtype", None)) or tensor.dtype


def _cast_as_built(module: Any) -> None:
    for tensors in (module._parameters, module._buffers):
        for key, tensor in tensors.items():
            if tensor is not None and (dtype := _built_dtype(module, key, tensor)) != tensor.dtype:
                tensors[key] = tensor.to(dtype)


def _modules(network: Any, layers: Sequence[Layer]) -> list[list[tuple[str, Any]]]:
    """The modules of each layer, and last those outside the layers."""
    part_of = {name: index for index, layer in enumerate(layers) for name in layer.modules}
    parts: list[list[tuple[str, Any]]] = [[] for _ in range(len(layers) + 1)]
    for name, module in network.named_modules():
        parts[part_of.get(".".join(name.split(".")[:2]), -1)].append((name, module))
    return parts


def sizes(network: Any, layers: Sequence[Layer]) -> list[int]:
    """Bytes in each layer, and last those outside the layers."""

    def size(module: Any) -> int:
        return sum(t.nbytes * _built_dtype(module, k, t).itemsize // t.dtype.itemsize for k, t in _own(module).items())

    if network not in _sizes:
        _sizes[network] = [sum(size(module) for _, module in part) for part in _modules(network, layers)]
    return _sizes[network]


def digest(patcher: Any) -> str:
    """It tells models apart by their weights and LoRAs, across restarts. The weights are read once for each load."""
    if patcher.model not in _digests:
        modules = _unpatched(patcher).diffusion_model.named_modules()
        tensors = [(name, {key: gguf.raw(t) for key, t in _own(module).items()}) for name, module in modules]
        _digests[patcher.model] = fingerprint(tensors, check=memory.throw_exception_if_processing_interrupted)
    return fingerprint([_digests[patcher.model], patcher.patches, patcher.force_cast_weights])


def parts(patcher: Any, layers: Sequence[Layer]) -> Iterator[tuple[int | None, dict[str, dict[str, Any]]]]:
    """Each layer's index and its modules' tensors, then None and the rest in pieces. Only one is merged at a time."""
    twin = _unpatched(patcher)
    merger = comfy.model_patcher.ModelPatcher(twin, patcher.load_device, patcher.offload_device)
    merger.patches = patcher.patches
    is_gguf = gguf.describe(twin.model_config.custom_operations) is not None

    def merged(name: str, original: Any) -> dict[str, Any]:
        prefix = f"{_NETWORK}.{name}." if name else f"{_NETWORK}."
        _cast_as_built(original)
        for key, parameter in list(original.named_parameters(recurse=False)):
            if prefix + key in patcher.patches and not gguf.is_quantised(parameter):
                merger.patch_weight_to_device(prefix + key, device_to=patcher.load_device)
        state = _own(original)
        original._parameters = {}  # the merged tensors now live only as long as the state
        merger.backup.clear()
        if is_gguf:
            return {k: gguf.export(t, prefix + k, patcher.patches.get(prefix + k, [])) for k, t in state.items()}
        return state

    *in_layers, rest = _modules(twin.diffusion_model, layers)
    outside = [(None, list(group)) for _, group in itertools.groupby(rest, lambda entry: entry[0].split(".")[:2])]
    for index, modules in [*enumerate(in_layers), *outside]:
        if states := {name: state for name, module in modules if (state := merged(name, module))}:
            yield index, states
