"""What a worker needs of its device to keep weights there: its memory, side streams, copies and pinning."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator

import psutil
import torch
from torch import Tensor

from sparsp_core.pool import nvml
from sparsp_core.pool.requests import Memory

_PORTABLE = 1  # cudaHostRegisterPortable
_CPU_OVERHEAD = 64 << 20
_CUDA_OVERHEAD = 1 << 30


class Hardware:
    """A worker's device. This base class is a CPU, which computes on the shared weights themselves."""

    separate = False  # whether weights must be copied into memory of its own

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def memory(self) -> Memory:
        return Memory(free=psutil.virtual_memory().available, held=0, overhead=_CPU_OVERHEAD)

    def cap(self, share: int | None) -> None:
        """Makes allocations fail beyond what the device has free, or beyond this worker's `share` of it."""

    def release(self) -> None:
        """Gives cached memory back to the system."""

    def recover(self) -> None:
        """Makes the device ready for work again, after it ran out of memory."""

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """A context for a background thread, whose work then neither waits for the main thread's nor holds that up."""
        with torch.inference_mode():
            yield

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for the work that this thread has queued so far."""
        return lambda: None

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fills each target from its source, and waits until that is done."""
        for target, source in pairs:
            target.copy_(source, non_blocking=True)
        self.mark()()

    def upload(self, tensor: Tensor) -> Tensor:
        """Returns a copy of the tensor on the device."""
        target = torch.empty_like(tensor, device=self.device)
        self.copy([(target, tensor)])
        return target

    def pin(self, memory: Tensor) -> bool:
        """Pins memory, and returns whether that worked. It must be unpinned before it is unmapped."""
        return False

    def unpin(self, memory: Tensor) -> None:
        pass


class Cuda(Hardware):
    separate = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._uuid = str(torch.cuda.get_device_properties(device).uuid)
        self._streams = threading.local()  # one for each thread, since the allocator caches memory by stream

    def memory(self) -> Memory:
        free, by_driver = torch.cuda.mem_get_info(self.device)[0], nvml.free_bytes(self._uuid)
        free = free if by_driver is None else min(free, by_driver)  # on Windows, the first misses other processes
        return Memory(free=free, held=torch.cuda.memory_reserved(self.device), overhead=_CUDA_OVERHEAD)

    def cap(self, share: int | None) -> None:
        """Caps torch's allocator. Windows' driver, also under WSL, would otherwise spill to RAM and slow every run."""
        now, total = self.memory(), torch.cuda.mem_get_info(self.device)[1]
        allowed = now.held + max(0, now.free - now.overhead // 4)  # the rest is for kernels that are yet to be loaded
        allowed = allowed if share is None else min(allowed, share)
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / total), self.device)

    def release(self) -> None:
        torch.cuda.empty_cache()

    def recover(self) -> None:
        with contextlib.suppress(RuntimeError):  # the next kernel would report the failed call as its own
            torch.zeros(1, device=self.device).add_(1).item()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        if not hasattr(self._streams, "own"):
            self._streams.own = torch.cuda.Stream(self.device)
        with super().aside(), torch.cuda.stream(self._streams.own):
            yield

    def mark(self) -> Callable[[], None]:
        event = torch.cuda.Event(blocking=True)  # or a thread that waits for it would spin
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize

    def pin(self, memory: Tensor) -> bool:
        if failed := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)):
            self.recover()
        return not failed

    def unpin(self, memory: Tensor) -> None:
        if int(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())):
            self.recover()


def hardware_of(device: torch.device) -> Hardware:
    return Cuda(device) if device.type == "cuda" else Hardware(device)
