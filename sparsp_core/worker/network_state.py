"""A worker's copy of the state that a step cache keeps in the network. See `patches/network_state.py`."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsp_core.patches.network_state import described, is_large, mapped, unsendable
from sparsp_core.pool.model_requests import SendState, StateError, StateTensor
from sparsp_core.weights.checksum import checksums


class NetworkState:
    """The state before the next model call, which every forward begins from, and the state `after` the latest one.

    Only the worker that finishes the forward has the large tensors. The others have NaN in their place, which
    validation finds if it reaches a layer.
    """

    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()
        self.after: dict[str, Any] = {}
        self._before: dict[str, Any] = {}
        self._kept: dict[int, Tensor] = {}
        self._numbers = itertools.count()

    def take(self, request: SendState, device: torch.device) -> None:
        def tensor_of(each: StateTensor) -> Tensor:
            place = device if each.on_card else torch.device("cpu")
            if each.data is not None:
                return each.data.to(place)
            if each.number in self._kept:
                return self._kept[each.number]
            return torch.full((), math.nan, dtype=each.dtype, device=place).expand(each.shape)

        self._kept = {number: self._kept[number] for number in request.in_use if number in self._kept}
        self.names, self._before = request.names, mapped(request.state, tensor_of)

    def forget(self) -> None:
        """End the model call that the state was sent for."""
        self.names, self._before, self.after = (), {}, {}

    @contextlib.contextmanager
    def in_place(self, network: Any) -> Iterator[None]:
        large: list[Tensor] = []

        def private(tensor: Tensor) -> Tensor:
            large.extend([tensor] if is_large(tensor) and any(tensor.stride()) else [])
            return tensor if is_large(tensor) else tensor.clone()

        attributes = vars(network)
        built = {name: attributes[name] for name in self.names if name in attributes}
        attributes.update(mapped(self._before, private))
        sums = checksums(large)
        try:
            yield
        finally:
            self.after = {name: attributes.pop(name) for name in self.names if name in attributes}
            attributes.update(built)
        if checksums(large) != sums:
            raise StateError("keeps state in a large tensor that it changes in place")

    def outgoing(self) -> dict[str, Any]:
        numbers = {id(tensor): number for number, tensor in self._kept.items()}

        def describe(tensor: Tensor) -> StateTensor:
            if not is_large(tensor) or id(tensor) in numbers:
                return described(tensor, numbers.get(id(tensor)), with_data=not is_large(tensor))
            self._kept[number := next(self._numbers)] = tensor
            return described(tensor, number, with_data=True)

        try:
            return mapped(self.after, describe)
        except TypeError as error:
            raise StateError(unsendable(error)) from None
