"""A digest of everything that decides a video, stable from one process to the next."""

import functools
import hashlib
import re
import types
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from sparsp_core.transport.message import as_bytes

_PIECE = 64 << 20
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def _tensor_digest(tensor: torch.Tensor) -> bytes:
    if type(tensor).__name__ == "QuantizedTensor":
        tensor = tensor.dequantize()
    digest = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    for piece in as_bytes(tensor).split(_PIECE):
        digest.update(piece.cpu().numpy().data)
    return digest.digest()


def _contents(thing: Any) -> Any:
    """Returns the values that identify an object that is not a container."""
    if isinstance(thing, types.CodeType):
        return thing.co_code, thing.co_consts, thing.co_names
    if isinstance(thing, types.FunctionType):
        cells = [cell.cell_contents for cell in thing.__closure__ or () if cell != types.CellType()]
        return thing.__qualname__, thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells
    if isinstance(thing, types.MethodType):
        return thing.__func__, thing.__self__
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, type):
        return [base.__qualname__ for base in thing.__mro__]
    if isinstance(thing, types.ModuleType):
        return thing.__name__
    if hasattr(thing, "__dict__"):
        return type(thing), vars(thing)
    return type(thing), "" if isinstance(thing, uuid.UUID) else _ADDRESS.sub("", repr(thing))  # both differ in each run


def _walk(
    thing: Any, opaque: tuple[type, ...], names: Mapping[int, str], path: tuple[int, ...]
) -> Iterator[bytes | torch.Tensor]:
    if id(thing) in names:
        yield f"<{names[id(thing)]}>,".encode()
    elif isinstance(thing, torch.Tensor):
        yield thing
    elif thing is None or isinstance(thing, bool | int | float | str | bytes | torch.dtype):
        yield f"{thing!r},".encode()
    elif isinstance(thing, opaque) or id(thing) in path:
        yield b"?,"
    else:
        if isinstance(thing, Mapping):
            parts = sorted(thing.items(), key=lambda item: repr(item[0]))
        elif isinstance(thing, set | frozenset):
            parts = sorted(thing, key=repr)
        else:
            parts = list(thing) if isinstance(thing, list | tuple) else [_contents(thing)]
        yield b"("
        for part in parts:
            yield from _walk(part, opaque, names, (*path, id(thing)))
        yield b")"


def fingerprint(
    thing: Any,
    opaque: tuple[type, ...] = (),
    check: Callable[[], None] = lambda: None,
    names: Mapping[int, str] | None = None,
) -> str:
    """Hashes a value, looking inside tensors, containers, objects and closures, but not instances of `opaque`.

    An object whose id is in `names` counts as that name. A model's weights take many seconds, so `check` is called
    between tensors and may cancel by raising.
    """
    digest, threads = hashlib.sha256(), ThreadPoolExecutor(torch.get_num_threads())
    try:
        walk = _walk(thing, opaque, names or {}, ())
        parts = [p if isinstance(p, bytes) else threads.submit(_tensor_digest, p) for p in walk]
        for part in parts:
            check()
            digest.update(part if isinstance(part, bytes) else part.result())
    finally:
        threads.shutdown(cancel_futures=True)
    return digest.hexdigest()
