"""Finds a paused sampler's state without knowing the sampler.

Whatever a sampler knows beyond its inputs, it computed from the model's predictions. So its state is the memory that
was computed from them and is still alive, and the numbers that it read out of such memory. A fresh sampler that is fed
made-up predictions does the same operations in the same order. Once its memory is overwritten, it is the old sampler.
"""

import collections
import contextlib
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_NUMBERS = {"item", "tolist", "equal", "allclose", "is_nonzero", "__bool__", "__float__", "__int__", "__index__"}
_OUT_OF_SIGHT = {"numpy", "__array__", "__dlpack__", "__deepcopy__"}
_VALUES_FROM_THE_FIRST = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


class OtherSamplerError(RuntimeError):
    """A snapshot does not fit the sampler that was made for it."""


@dataclass(frozen=True)
class Snapshot:
    """A paused sampler's state."""

    memory: dict[int, Tensor]  # bytes, by the order in which they were allocated
    numbers: list[Any]
    trace: int  # a checksum of the operations that made `memory`


def _tensors(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor) and nested.layout == torch.strided:
        yield nested
    elif isinstance(nested, list | tuple):
        for item in nested:
            yield from _tensors(item)


class Tracker(TorchFunctionMode):
    """Follows the memory that a sampler computes from predictions. Enter it in the sampler's thread.

    It is `blind` once a prediction's values have left torch as an array.
    """

    def __init__(self) -> None:
        super().__init__()
        self._paused = self.blind = False
        self._serials = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self._counter, self._trace = itertools.count(), 0
        self._numbers: list[Any] = []
        self._dictated = collections.deque[Any]()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def follow(self, tensor: Tensor, made_by: str) -> None:
        if (storage := tensor.untyped_storage()) not in self._serials:
            self._serials[storage] = next(self._counter)
            self._trace = zlib.crc32(made_by.encode(), self._trace)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        read = args[:1] if name in _VALUES_FROM_THE_FIRST else (*args, *kwargs.values())
        ignored = self._paused or name.startswith("new_") or name.endswith("_like")
        if ignored or not any(tensor.untyped_storage() in self._serials for tensor in _tensors(read)):
            return func(*args, **kwargs)
        if name in _NUMBERS:
            self._numbers.append(self._dictated.popleft() if self._dictated else func(*args, **kwargs))
            return self._numbers[-1]
        self.blind |= name in _OUT_OF_SIGHT
        result = func(*args, **kwargs)
        for tensor in _tensors(args[0] if name == "__setitem__" else result):
            self.follow(tensor, name)
        return result

    def _memory(self) -> dict[int, Tensor]:
        return {
            serial: torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            for storage, serial in list(self._serials.items())
        }

    def snapshot(self) -> Snapshot:
        """Returns the sampler's state without copying it, so it holds only until the sampler goes on."""
        return Snapshot(self._memory(), self._numbers, self._trace)

    def dictate(self, snapshot: Snapshot) -> None:
        """Makes the sampler read the numbers that it read before, so that it takes the same branches."""
        self._dictated.extend(snapshot.numbers)

    def overwrite(self, snapshot: Snapshot) -> None:
        # What only one side has was waiting for the garbage collector.
        pairs = [(ours, snapshot.memory[key]) for key, ours in self._memory().items() if key in snapshot.memory]
        if self._trace != snapshot.trace or self._dictated or any(len(a) != len(b) for a, b in pairs):
            raise OtherSamplerError("the sampler computes differently from the one that was saved")
        for ours, saved in pairs:
            ours.copy_(saved)
