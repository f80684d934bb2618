"""The pools' entry in ComfyUI's list of loaded models, the only place where its loads and /free can be seen."""

from collections.abc import Callable

import comfy.model_management as memory
import comfy.model_patcher
import torch


class Lease(memory.LoadedModel):
    """A loaded model in ComfyUI's eyes, through which its memory management reaches the pools.

    `offload` has idle workers leave ComfyUI's card. `close` ends idle pools, and says whether none is left.
    """

    def __init__(self, offload: Callable[[], None], close: Callable[[], bool]) -> None:
        cpu = torch.device("cpu")
        self._patcher = comfy.model_patcher.ModelPatcher(torch.nn.Module(), memory.get_torch_device(), cpu)
        self._offload, self._close = offload, close
        super().__init__(self._patcher)
        self.model_load()

    def __eq__(self, other: object) -> bool:
        """Offloads idle workers when ComfyUI searches its list for another model, as it does before each load.

        ComfyUI would not ask for memory on Windows, where it cannot see what other processes hold. Some nodes have it
        load all that it lists again, and it puts a plain entry in the place of one that it does not find then.
        """
        if not (same := getattr(other, "model", None) is self._patcher):
            self._offload()
        return same

    def model_offloaded_memory(self) -> int:
        return -1  # which puts it last in the order of unloading

    def model_unload(self, memory_to_free: float | None = None, unpatch_weights: bool = True) -> bool:
        if memory_to_free is None or memory_to_free > 1e29:
            return self._close()
        self._offload()
        return False


_held: list[Lease] = []  # at most one


def _list() -> None:
    """Lists the lease if it is missing. ComfyUI takes an entry off while loading it, and leaves it off on failure."""
    if not any(isinstance(entry, Lease) for entry in memory.current_loaded_models):
        memory.current_loaded_models.extend(_held)


def take(offload: Callable[[], None], close: Callable[[], bool]) -> Lease:
    """Lists and returns the one lease. Any thread may call this, since appending disturbs no loop over the list."""
    _held[:] = _held or [Lease(offload, close)]
    _list()
    return _held[0]


def put_first() -> None:
    """Moves the lease to the front, so that ComfyUI's search meets it even when the model that it seeks is listed."""
    _list()
    memory.current_loaded_models.sort(key=lambda entry: not isinstance(entry, Lease))


def give_up() -> None:
    _held.clear()
    memory.current_loaded_models[:] = [entry for entry in memory.current_loaded_models if not isinstance(entry, Lease)]
