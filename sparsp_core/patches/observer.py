"""A patch in the last layer's place that only looks at that layer's result, as Spectrum's does to forecast later steps.

It shares its state with wrappers in ComfyUI's process, so it stays there, and is shown the result after the call.
"""

import contextlib
import math
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from sparsp_core.models.adapter import Args
from sparsp_core.models.minimax import block_sparse
from sparsp_core.patches import variables
from sparsp_core.patches.model_patches import ModelPatches
from sparsp_core.patches.patch_set import layer_patch
from sparsp_core.patches.private_copy import private_copy
from sparsp_core.patches.reach import MODELS, Reach
from sparsp_core.transport.values import is_plain
from sparsp_core.weights.checksum import checksums


class _Unseen:
    """Takes the place of the layer's arguments, which only the workers have."""


def _passes_on(args: Any, extra: Args) -> Any:
    return extra["original_block"](args)


def _only_looks(patch: Any, name: str, result: Tensor) -> bool:
    args, given, before = _Unseen(), list[Any](), checksums([result])

    def layer(passed: Any) -> Args:
        given.append(passed)
        return {name: result}

    out = patch(args, {"original_block": layer})
    return given == [args] and out.keys() == {name} and out[name] is result and checksums([result]) == before


class Observer:
    """A patch that a wrapper has put around the last layer for one call. A patch that it wraps stays on the workers."""

    def __init__(self, model: ModelPatches, hook: tuple[str, int], options: Args) -> None:
        self._model, self._hook, self.patch = model, hook, layer_patch(options, hook)
        listed = layer_patch(model.patcher.model_options.get("transformer_options", {}), hook)
        self.exists = isinstance(self.patch, types.FunctionType) and self.patch is not listed
        cells = [cell for cell in self.patch.__closure__ or () if cell != types.CellType()] if self.exists else []
        held = ((cell, cell.cell_contents) for cell in cells)
        self._inner = [
            (cell, each) for cell, each in held if callable(each) and (each is listed or block_sparse.recognises(each))
        ]

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        for cell, _ in self._inner:
            cell.cell_contents = _passes_on
        try:
            yield
        finally:
            for cell, patch in self._inner:
                cell.cell_contents = patch

    def taken_from(self, options: Args) -> Args:
        """Returns the options without this patch, and without its objects, unless another patch names their keys."""
        layers = {hook: patch for hook, patch in options["patches_replace"]["dit"].items() if hook != self._hook}
        layers.update((self._hook, patch) for _, patch in self._inner)
        options = options | {"patches_replace": options["patches_replace"] | {"dit": layers}}
        with self._alone():
            held = {id(cell.cell_contents) for cell in self.patch.__closure__ or () if cell != types.CellType()}
        own = {key for key, value in options.items() if id(value) in held and not is_plain(value)} - {"wrappers"}
        others = [value for key, value in options.items() if key not in (*own, "wrappers", "callbacks")]
        reach = Reach([others, self._model.patcher.object_patches], self._model.names)
        own -= {*reach.words, *(thing for thing, _ in reach.things if isinstance(thing, str))}
        return {key: value for key, value in options.items() if key not in own}

    def only_looks(self, name: str, result: Tensor) -> bool:
        """Whether a copy of the patch leaves the layer's arguments unread, and hands on its result untouched."""
        with self._alone():
            before = variables.Values(variables.of_patches(Reach([self.patch], self._model.names)))
            try:
                return _only_looks(private_copy(self.patch, MODELS, largest=math.inf), name, result.clone())
            except Exception:  # any pack's code runs here
                return False
            finally:
                before.restore()

    def show(self, name: str, result: Tensor) -> bool:
        """Runs the patch on the layer's result. Returns whether it still only looked."""
        with self._alone():
            return _only_looks(self.patch, name, result)
