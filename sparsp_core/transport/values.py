"""Nested Python values as JSON and a list of tensors."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from sparsp_core.transport.message import DTYPES, ProtocolError

_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "list": list}
_RECORDS: dict[str, Any] = {}
Kind = TypeVar("Kind", bound=type)


def record(kind: Kind) -> Kind:
    """Lets a dataclass travel as its fields. Only classes that a process has marked so are ever built there."""
    _RECORDS[_name(kind)] = kind
    return kind


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def pack(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Returns a value's JSON form, and appends its tensors to `tensors`. Raises TypeError for all but plain data."""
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
    if (name := _name(type(value))) in _RECORDS:
        fields = {field.name: pack(getattr(value, field.name), tensors) for field in dataclasses.fields(value)}
        return ["record", [name, fields]]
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
        if kind == "record":
            name, fields = content
            return _RECORDS[name](**{field: unpack(item, tensors) for field, item in dict(fields).items()})
        if kind == "dict":
            return {unpack(key, tensors): unpack(item, tensors) for key, item in content}
        return (set if kind == "set" else _SEQUENCES[kind])([unpack(item, tensors) for item in content])
    except (ValueError, TypeError, LookupError) as error:
        raise ProtocolError(f"unreadable value: {error!r}") from error


def leaves(nested: Any) -> Iterator[Any]:
    """The values inside nested mappings, lists and tuples. Unlike torch's pytree, it enters their subclasses too."""
    if isinstance(nested, Mapping | list | tuple):
        for item in nested.values() if isinstance(nested, Mapping) else nested:
            yield from leaves(item)
    else:
        yield nested
