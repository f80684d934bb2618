"""What a job's identity needs beyond `fingerprint`, which sees neither globals nor the inside of every object.

It is added only where that matters, so any other job keeps the name under which a release has stored its journal.
"""

import collections
import functools
import random
import types
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.model_base
import comfy.model_patcher
import numpy as np
import torch

from sparsp_core.models.loading import state
from sparsp_core.patches import origin, rules, titles, variables
from sparsp_core.patches.model_patches import ModelPatches
from sparsp_core.patches.reach import MODELS, SCALARS, Reach, Variable, is_code
from sparsp_core.storage.fingerprint import fingerprint
from sparsp_core.transport.values import is_plain, leaves

_OF_HIDDEN_VALUES = (np.ndarray, np.generic, collections.deque, random.Random)
_SEEN_INTO = (dict, list, tuple, set, frozenset, types.CodeType, functools.partial, staticmethod)
_AS_AT_IMPORT = "as at import"


def _has_values_in_c(thing: Any) -> bool:
    """Whether an object has values that are neither in its `__dict__` nor in its repr."""
    return bool(getattr(thing, "__slots__", ())) if hasattr(thing, "__dict__") else " at 0x" in repr(thing)


class Identity:
    """The part of a job's identity that covers the hidden state of its patches.

    `hashed` are the files that the identity has already. `unreadable` are the patches that have no identity.
    """

    def __init__(self, models: Sequence[ModelPatches], others: Any, hashed: set[str]) -> None:
        self._models, self._hashed = models, hashed
        self._names = {key: name for model in models for key, name in model.names.items()}
        found = [[*each.attributes.items(), *each.hooks, *each.variables] for each in (m.finder.find() for m in models)]
        others = [each for each in leaves(others) if not is_plain(each)]
        roots = [*leaves(found), *(patch for model in models for patch in model.listed), *others]
        code = Reach(roots, self._names).code
        self._written = {name for each in code for name in origin.assigned(each)}
        read = [model.finder.added(model.modules, code) for model in models]
        if any("attachment" in word for each in code for word in origin.words(each)):
            read += [{key: each for key, each in m.patcher.attachments.items() if key != rules.KEY} for m in models]
        roots += filter(None, read)
        alone = [(root, self._reach([root])) for root in roots]
        self.unreadable = [root for root, reach in alone if reach.unreadable]
        self._needed = any(found) or any(read) or any(self._is_hidden(reach) for _, reach in alone)
        self._roots = roots

    def _read(self, variable: Variable) -> Any:
        value = variable.value
        if is_code(value):
            return value
        if not variables.is_set(variable):  # a literal counts, but what a library computes may depend on the card
            literal = origin.COMPUTED not in origin.at_import(variable.owner, variable.name) and value not in (None, {})
            return repr(value) if literal and is_plain(value) else _AS_AT_IMPORT
        if variables.is_cache(variable, self._written) and not is_plain(value):  # such as a decoder for previews
            plain = {key: each for key, each in value.items() if is_plain(each)} if isinstance(value, dict) else {}
            return plain or _AS_AT_IMPORT
        return value

    def _reach(self, roots: Sequence[Any]) -> Reach:
        return Reach(roots, self._names, read=self._read)

    def _is_own(self, thing: Any) -> bool:
        return any(getattr(thing, "model", thing) is model.patcher.model for model in self._models)

    def _is_other_model(self, thing: Any, foreign: bool) -> bool:
        """Whether this is another model. Stock nodes hold a clone for its settings, but a pack may run other LoRAs."""
        if isinstance(thing, comfy.model_patcher.ModelPatcher) and foreign:
            return all(thing.patches_uuid != model.patcher.patches_uuid for model in self._models)
        return isinstance(thing, MODELS[:2]) and not self._is_own(thing)

    def _is_hidden(self, reach: Reach) -> bool:
        """Whether `fingerprint` gives the same for another job's patch."""
        foreign = bool(reach.code)
        for thing, parts in reach.things:
            if isinstance(thing, _OF_HIDDEN_VALUES) or self._is_other_model(thing, foreign):
                return True
            if isinstance(thing, dict) and foreign and list(thing) != sorted(thing, key=repr):
                return True
            if parts > 0 and not is_code(thing) and not isinstance(thing, _SEEN_INTO) and _has_values_in_c(thing):
                return True
        return any(map(self._is_hidden_variable, reach.variables))

    def _is_hidden_variable(self, variable: Variable) -> bool:
        if isinstance(value := variable.value, types.FunctionType) and origin.is_by_value(value.__globals__):
            unhashed = not origin.is_stock(value.__globals__) and value.__code__.co_filename not in self._hashed
            return unhashed or variables.is_set(variable)
        return variables.is_set(variable) and self._read(variable) is not _AS_AT_IMPORT

    def _tokens(self, reach: Reach) -> Iterator[Any]:
        for thing, parts in reach.things:
            if id(thing) in self._names:
                yield self._names[id(thing)]
            elif isinstance(thing, torch.Tensor):
                yield thing
            elif self._is_other_model(thing, bool(reach.code)):
                patcher = (
                    thing if hasattr(thing, "patches") else comfy.model_patcher.ModelPatcher(thing, "cpu", "cpu", 1)
                )
                yield state.digest(patcher), fingerprint([patcher.model_options, patcher.object_patches], MODELS)
            elif isinstance(thing, SCALARS) and not isinstance(thing, torch.device):
                yield repr(thing), parts
            else:
                yield type(thing).__qualname__, parts

    def parts(self) -> tuple[str, ...]:
        if self.unreadable:
            return (uuid.uuid4().hex,)
        return (fingerprint(list(self._tokens(self._reach(self._roots)))),) if self._needed else ()

    def note(self) -> str:
        return (
            f"{titles.titled(self.unreadable)} holds something that cannot be compared with an earlier run's, so this "
            "job has a journal of its own. It starts over if it is queued again."
        )
