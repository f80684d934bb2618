"""Keeps the windows of a long video from sharing the state that patches keep outside their own objects."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sparsp_core.patches import rules, variables
from sparsp_core.patches.model_patches import ModelPatches
from sparsp_core.patches.private_copy import LARGEST_COPIED
from sparsp_core.patches.reach import Reach
from sparsp_core.weights.checksum import checksums


class WindowStates:
    """Each window's globals and class attributes. The first has the real ones, and others swap in their copies."""

    def __init__(self, models: Sequence[ModelPatches], many: bool) -> None:
        reach = Reach([patch for model in models for patch in model.listed], {k for m in models for k in m.names})
        self._variables = variables.of_patches(reach)
        self.before = variables.Values(self._variables)
        self._of_windows: dict[int, variables.Values] = {}
        self._begun: dict[int, tuple[variables.Values, list[int]]] = {}  # what each expert's wrappers set at its start
        self._large = [x for x, _ in reach.things if many and type(x) is torch.Tensor and x.numel() > LARGEST_COPIED]
        self._shared: dict[ModelPatches, tuple[Any, list[int]]] = {}
        self._many = many

    @contextlib.contextmanager
    def beginning(self, expert: int, model: ModelPatches) -> Iterator[None]:
        """Records what an expert's wrappers set inside this block, which is the start of its sampling."""
        earlier = variables.Values(self._variables)
        yield
        self._begun[expert] = variables.Values(self._variables), earlier.changed()
        self._shared[model] = model.finder.find().ids(), checksums(self._large)

    def enter(self, window: int, expert: int) -> None:
        if window:
            self._of_windows.setdefault(window, self.before.copy()).take(*self._begun[expert])

    def of(self, window: int) -> contextlib.AbstractContextManager[None]:
        return self._of_windows[window].in_place() if window else contextlib.nullcontext()

    def leave(self, window: int) -> variables.Values:
        """Removes and returns a window's copies, for its last pass."""
        return self._of_windows.pop(window)

    def check(self, model: ModelPatches) -> None:
        """Raises before a model call if state that has no copies has changed, since another window may be using it."""
        found, sums = self._shared[model]
        if self._many and (model.finder.find().ids() != found or checksums(self._large) != sums):
            cause = "changes the network's modules or a large tensor during sampling, which all windows would share"
            raise rules.unfit(rules.around_calls(model.patcher), cause, "Bypass it, or make the clip one block.")
