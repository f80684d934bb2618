"""Carries a step cache's state between ComfyUI's network and the workers. See `patches/network_state.py`."""

import dataclasses
import itertools
import weakref
from typing import Any

from torch import Tensor

from sparsp_core.engine.dispatch import Item
from sparsp_core.engine.model import Model
from sparsp_core.patches.network_state import OFF_CARD, described, is_large, mapped, unsendable
from sparsp_core.planner.layout import Layout
from sparsp_core.pool.model_requests import Problem, RunsLayers, SendState, StateTensor
from sparsp_core.pool.pool import Pool
from sparsp_core.weights.checksum import checksums

_UNDECIDED = Problem("unfit", "keeps state inside the network, and decided differently on two workers")


def _light(tensor: StateTensor) -> StateTensor:
    needless = tensor.data is not None and is_large(tensor.data) and tensor.data.is_floating_point()
    return dataclasses.replace(tensor, data=None) if needless else tensor


def _updated(old: Any, new: Any) -> Any:
    """Returns `new`, in the containers of `old`, since a wrapper may hold on to them."""
    if type(old) is type(new) is dict:
        items = {key: _updated(old.get(key), item) for key, item in new.items()}
        old.clear()
        old.update(items)
    elif type(old) is type(new) is list:
        old[:] = itertools.starmap(_updated, zip(old + [None] * len(new), new, strict=False))
    else:
        return new
    return old


class StateSync:
    """One model's state. The worker that finishes the forward keeps the large tensors that it made, by number."""

    def __init__(self, pool: Pool, layout: Layout) -> None:
        self._pool, self._members, self._finisher = pool, layout.members, layout.workers[-1][0]
        self._kept: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._sums: dict[int, int] = {}
        self._names: tuple[str, ...] = ()

    def _described(self, tensor: Tensor) -> StateTensor:
        for number, kept in self._kept.items():
            if kept is tensor and checksums([tensor]) == [self._sums[number]]:
                return described(tensor, number, with_data=False)
        return described(tensor, None, with_data=True)

    def send(self, model: Model, names: tuple[str, ...], item: Item) -> bool | Problem:
        """Sends these attributes for a call. Returns whether it will run the layers, which all must agree on."""
        assert item.patching
        self._names, attributes = names, vars(model.network)
        try:
            state = mapped({name: attributes[name] for name in names if name in attributes}, self._described)
        except TypeError as error:
            return Problem("unfit", unsendable(error))
        request = SendState(model=model.key, names=names, state=state, in_use=list(self._kept))
        self._pool.call([self._finisher], request)
        if others := [worker for worker in self._members if worker != self._finisher]:
            self._pool.call(others, dataclasses.replace(request, state=mapped(state, _light)))
        answers = self._pool.call(self._members, RunsLayers(model.key, item.inputs, item.patching))
        if problem := next((each for each in answers if isinstance(each, Problem)), None):
            return dataclasses.replace(problem, kind="unfit")
        return answers[0] if len(set(answers)) == 1 else _UNDECIDED

    def take(self, model: Model, state: dict[str, Any]) -> None:
        """Give ComfyUI's network the state that the call has left."""

        def tensor_of(each: StateTensor) -> Tensor:
            if each.data is None:
                assert each.number is not None
                return self._kept[each.number]
            if each.number is None:
                return each.data.to(model.patcher.load_device) if each.on_card else each.data
            self._kept[each.number], (self._sums[each.number],) = each.data, checksums([each.data])
            OFF_CARD.update({each.data: True} if each.on_card else {})
            return each.data

        state, attributes = mapped(state, tensor_of), vars(model.network)
        for name in self._names:
            earlier = attributes.pop(name, None)
            attributes.update({name: _updated(earlier, state[name])} if name in state else {})
