"""Nested Python values as JSON and a list of tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from sparsp_core.transport.message import DTYPES, ProtocolError

_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "list": list}


def pack(value: Any, tensors: list[torch.Tensor]) -> Any:
    """The value's JSON form. Its tensors are appended to `tensors`. Raises TypeError for anything but plain data."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ["tensor", len(tensors) - 1]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value)]
    if isinstance(value, dict):
        return ["dict", [[pack(key, tensors), pack(item, tensors)] for key, item in value.items()]]
    if isinstance(value, set | frozenset):
        return ["set", [pack(item, tensors) for item in sorted(value)]]
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return [kind, [pack(item, tensors) for item in value]]
    raise TypeError(f"{type(value).__name__} is not plain data")


def is_plain(value: Any) -> bool:
    try:
        pack(value, [])
    except TypeError:
        return False
    return True


def unpack(packed: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if not isinstance(packed, list):
        return packed
    try:
        kind, content = packed
        if kind == "tensor":
            return tensors[content]
        if kind == "dtype":
            return DTYPES[content]
        if kind == "dict":
            return {unpack(key, tensors): unpack(item, tensors) for key, item in content}
        return (set if kind == "set" else _SEQUENCES[kind])([unpack(item, tensors) for item in content])
    except (ValueError, TypeError, LookupError) as error:
        raise ProtocolError(f"unreadable value: {error!r}") from error
