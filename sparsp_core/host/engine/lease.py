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

        It would not ask for memory on Windows, where it cannot see what other processes hold.
        """
        if other is not self:
            self._vacate()
        return other is self

    def model_offloaded_memory(self) -> int:
        return -1  # which puts it last in the order of unloading

    def model_unload(self, memory_to_free: float | None = None, unpatch_weights: bool = True) -> bool:
        if memory_to_free is None or memory_to_free > 1e29:
            return self._close()
        self._vacate()
        return False


def _listed() -> list[Lease]:
    return [entry for entry in memory.current_loaded_models if isinstance(entry, Lease)]


def take(vacate: Callable[[], None], close: Callable[[], bool]) -> Lease:
    """Any thread may call this: appending moves none of the entries that ComfyUI is going through."""
    if not _listed():
        memory.current_loaded_models.append(Lease(vacate, close))
    return _listed()[0]


def put_first() -> None:
    """So that ComfyUI's search meets it even when the model that it looks for is listed."""
    memory.current_loaded_models.sort(key=lambda entry: not isinstance(entry, Lease))


def give_up() -> None:
    memory.current_loaded_models[:] = [entry for entry in memory.current_loaded_models if not isinstance(entry, Lease)]
