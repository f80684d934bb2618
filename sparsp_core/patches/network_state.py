"""The state that a step cache, such as TeaCache, keeps in attributes of the network whose forward it has replaced.

ComfyUI's network keeps that state, where the cache's wrapper can read and reset it, and where a run finds it if it
loses a worker or leaves the pool. Each model call takes it to the workers, and brings back what one of them made of it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparsp_core.patches import origin
from sparsp_core.patches.private_copy import LARGEST_COPIED
from sparsp_core.patches.reach import Reach
from sparsp_core.pool.model_requests import StateTensor

OFF_CARD = WeakIdKeyDictionary()  # the large tensors that belong on a card, and wait in RAM while the pool has it


def names_in(objects: Mapping[str, Any], modules: Mapping[int, str]) -> tuple[str, ...]:
    """The attributes that are assigned by those object patches which replace a method of the network itself."""
    code = Reach([patch for path, patch in objects.items() if "." not in path and callable(patch)], modules).code
    return tuple(sorted({name for each in code for name in origin.words(each, "STORE_ATTR")}))


def mapped(state: Any, change: Callable[[Any], Any]) -> Any:
    """Returns a copy with its tensors changed. Raises TypeError for all but numbers, text and plain containers."""
    if type(state) is dict:
        return {key: mapped(item, change) for key, item in state.items()}
    if type(state) in (list, tuple):
        return type(state)(mapped(item, change) for item in state)
    if type(state) in (Tensor, StateTensor):
        return change(state)
    if state is None or isinstance(state, int | float | str):
        return state
    raise TypeError(f"{type(state).__name__} is not plain data")


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() > LARGEST_COPIED


def described(tensor: Tensor, number: int | None, with_data: bool) -> StateTensor:
    on_card = not tensor.is_cpu or tensor in OFF_CARD
    return StateTensor(number, tensor if with_data else None, tensor.shape, tensor.dtype, on_card)


def unsendable(error: TypeError) -> str:
    return f"keeps state inside the network that cannot be sent ({error})"


def return_to_card(network: Any, device: torch.device) -> None:
    """Put the state where stock would have it, for a run that leaves the pool."""

    def visit(part: Any) -> Any:
        if type(part) in (dict, list):
            for key in part if type(part) is dict else range(len(part)):
                part[key] = visit(part[key])
        return part.to(device) if type(part) is Tensor and part in OFF_CARD else part

    if len(OFF_CARD):
        visit(vars(network))
