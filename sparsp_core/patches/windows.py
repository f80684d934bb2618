"""Keeps the windows of a long video from sharing the state that patches keep outside their own objects."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sparsp_core.denoise.private import LARGEST_COPIED
from sparsp_core.host.model import patches
from sparsp_core.host.model.model import Model
from sparsp_core.patches import variables
from sparsp_core.patches.reach import Reach
from sparsp_core.weights.checksum import checksums


class WindowStates:
    """The first window has the real globals and class attributes. Each other has copies, put in place while it runs."""

    def __init__(self, models: Sequence[Model], many: bool) -> None:
        reach = Reach(
            [patch for model in models for patch in model.listed_patches], {k for m in models for k in m.names}
        )
        self._variables = variables.of_patches(reach)
        self.before = variables.Values(self._variables)
        self._of_windows: dict[int, variables.Values] = {}
        self._begun: dict[int, tuple[variables.Values, list[int]]] = {}  # what each expert's wrappers set at its start
        self._large = [x for x, _ in reach.things if many and type(x) is torch.Tensor and x.numel() > LARGEST_COPIED]
        self._shared: dict[Model, tuple[Any, list[int]]] = {}
        self._many = many

    @contextlib.contextmanager
    def beginning(self, expert: int, model: Model) -> Iterator[None]:
        """Around the start of an expert's sampling."""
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
        """For a window's last pass."""
        return self._of_windows.pop(window)

    def check(self, model: Model) -> None:
        """Before a call of the network. What has no copies must not change while another window may be using it."""
        found, sums = self._shared[model]
        if self._many and (model.finder.find().ids() != found or checksums(self._large) != sums):
            cause = "changes the network's modules or a large tensor during sampling, which all windows would share"
            raise patches.unfit(patches.around_calls(model.patcher), cause, "Bypass it, or make the clip one block.")
