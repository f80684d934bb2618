"""The pools' entry in ComfyUI's list of loaded models, the only place where its loads and /free can be seen."""

from collections.abc import Callable

import comfy.model_management as memory
import comfy.model_patcher
import torch


class Lease(memory.LoadedModel):
    """`vacate` has idle workers leave ComfyUI's card. `close` ends idle pools, and says whether none is left."""

    def __init__(self, vacate: Callable[[], None], close: Callable[[], bool]) -> None:
        cpu = torch.device("cpu")
        self._patcher = comfy.model_patcher.ModelPatcher(torch.nn.Module(), memory.get_torch_device(), cpu)
        self._vacate, self._close = vacate, close
        super().__init__(self._patcher)
        self.model_load()

    def __eq__(self, other: object) -> bool:
        """Before ComfyUI loads a model, it looks for it in the list.

        It would not ask for memory on Windows, where it cannot see what other processes hold. Some nodes have it load
        all that it lists again, and it puts a plain entry in the place of one that it does not find then.
        """
        if not (same := getattr(other, "model", None) is self._patcher):
            self._vacate()
        return same

    def model_offloaded_memory(self) -> int:
        return -1  # which puts it last in the order of unloading

    def model_unload(self, memory_to_free: float | None = None, unpatch_weights: bool = True) -> bool:
        if memory_to_free is None or memory_to_free > 1e29:
            return self._close()
        self._vacate()
        return False


_held: list[Lease] = []  # at most one


def _list() -> None:
    """ComfyUI takes an entry off while it loads it, and leaves it off if that fails."""
    if not any(isinstance(entry, Lease) for entry in memory.current_loaded_models):
        memory.current_loaded_models.extend(_held)


def take(vacate: Callable[[], None], close: Callable[[], bool]) -> Lease:
    """Any thread may call this: appending moves none of the entries that ComfyUI is going through."""
    _held[:] = _held or [Lease(vacate, close)]
    _list()
    return _held[0]


def put_first() -> None:
    """So that ComfyUI's search meets it even when the model that it looks for is listed."""
    _list()
    memory.current_loaded_models.sort(key=lambda entry: not isinstance(entry, Lease))


def give_up() -> None:
    _held.clear()
    memory.current_loaded_models[:] = [entry for entry in memory.current_loaded_models if not isinstance(entry, Lease)]
