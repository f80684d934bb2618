"""One emulated card. It needs only torch."""

import collections
import contextlib
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from benchmarks.emulation import GIGABYTE, Card
from sparsp_core.worker.hardware import Hardware, Memory

_CONTEXTS_AND_RESERVE = 1.6  # gigabytes: ComfyUI's context and the worker's, and ComfyUI's reserve
_PLAIN = (Tensor, torch.nn.Parameter)


def _mapped(tensor: Any) -> bool:
    return type(tensor) in _PLAIN and tensor.is_cpu and not tensor.untyped_storage().resizable()


class _Counting(TorchDispatchMode):
    """Whatever an operator makes is on the card, unless it is a view of mapped RAM."""

    def __init__(self, card: "EmulatedCard", computes: bool) -> None:
        super().__init__()
        self._card, self._computes = card, computes

    def __torch_dispatch__(self, operator: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in _PLAIN and hasattr(kind, "__tensor_flatten__") for kind in kinds):
            return NotImplemented  # a quantised tensor comes back here with its plain parts
        result = operator(*args, **kwargs or {})
        made = [leaf for leaf in (result if type(result) in (tuple, list) else [result]) if type(leaf) in _PLAIN]
        if operator is torch.ops.aten.copy_.default and _mapped(result):
            self._card.traffic["written_back_bytes"] += result.nbytes
        elif self._computes and made and not _mapped(made[0]):
            self._card.traffic["unfetched_bytes"] += sum(t.nbytes for t in tree_leaves(args) if _mapped(t))
        self._card.take(made)
        return result


class EmulatedCard(Hardware):
    separate = True

    def __init__(self, card: Card) -> None:
        super().__init__(torch.device("cpu"))
        self.card, self.peak, self.pinned = card, 0, 0
        self.traffic: collections.Counter[str] = collections.Counter()
        self._live: dict[int, int] = {}
        self._held = 0
        self._books, self._link = threading.RLock(), threading.Lock()

    @property
    def _capacity(self) -> int:
        return int((self.card.gigabytes - _CONTEXTS_AND_RESERVE) * GIGABYTE)

    def take(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            with self._books:
                if not tensor.is_cpu or not storage.resizable() or storage._cdata in self._live:
                    continue
                if self._held + storage.nbytes() > self._capacity - self.card.unseen * GIGABYTE:
                    raise getattr(torch, self.card.error)(
                        f"CUDA out of memory. Tried to allocate {storage.nbytes()} B."
                    )
                self._live[storage._cdata] = storage.nbytes()
                self._held += storage.nbytes()
                self.peak = max(self.peak, self._held)
                weakref.finalize(storage, self._free, storage._cdata)

    def _free(self, storage: int) -> None:
        with self._books:
            self._held -= self._live.pop(storage)

    def computing(self) -> _Counting:
        return _Counting(self, computes=True)

    def memory(self) -> Memory:
        return Memory(free=self._capacity - self._held, held=self._held, overhead=GIGABYTE)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        with super().aside(), _Counting(self, computes=False):
            yield

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        with self._link:
            pairs, began = list(pairs), time.perf_counter()
            super().copy(pairs)
            seconds = sum(target.nbytes for target, _ in pairs) / self.card.upload_bytes
            time.sleep(max(0.0, began + seconds - time.perf_counter()))

    def upload(self, tensor: Tensor) -> Tensor:
        """This is a fetch, also in the middle of computing."""
        with _disable_current_modes(), _Counting(self, computes=False):
            return super().upload(tensor)

    def pin(self, memory: Tensor) -> bool:
        self.pinned += memory.nbytes
        return True

    def unpin(self, memory: Tensor) -> None:
        self.pinned -= memory.nbytes
