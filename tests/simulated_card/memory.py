"""Allocations on the card, and the checks of every access to them."""

import torch

from tests.simulated_card import failures, process, streams
from tests.simulated_card.process import CARD, LOCK, USAGES

# Unwritten memory holds this again and again. It is NaN in fp16, bf16 and fp32, and no kernel makes that NaN.
_UNWRITTEN = b"\xa5\xff"
_WORDS = {
    kind.itemsize: (kind, int.from_bytes(_UNWRITTEN * (kind.itemsize // 2), "little", signed=True))
    for kind in (torch.int16, torch.int32, torch.int64)
}
_fraction = 1.0


def set_fraction(fraction, device=None):
    global _fraction
    _fraction = fraction


def get_fraction(device=None):
    return _fraction


def check_room(size):
    def fits():
        return size + sum(usage.held_bytes for usage in USAGES) <= CARD.total_bytes - CARD.unseen_bytes

    if not fits():
        CARD.forget_dead_processes()
    if not fits() or process.usage.held_bytes + size > _fraction * CARD.total_bytes or failures.due():
        if CARD.runtime_error:
            raise torch.AcceleratorError("CUDA error: out of memory")
        raise torch.OutOfMemoryError("Allocation on device ")  # the words of cudaMallocAsync, which ComfyUI chooses


class Allocation:
    """Making one counts as a write on its stream, as it does for both of torch's allocators."""

    size = 0

    def __init__(self, ram, unwritten):
        self.ram, self._stream = ram, streams.current()
        self.filled = 0 if unwritten else ram.nbytes()  # the first bytes, which are known to be written
        self.recorded = set()  # the streams given to `record_stream`
        self._accesses, self._latest = {}, {}  # by stream
        with LOCK:
            if size := ram.nbytes():
                check_room(size)
            self.size, self._usage = size, process.usage
            self._usage.held_bytes += size
            self._usage.peak_bytes = max(self._usage.peak_bytes, self._usage.held_bytes)
            self.access(0, size, True, "its allocation", self._stream.launch())

    def access(self, start, stop, writes, kernel, launch):
        own = streams.current()
        for other, latest in self._latest.items():
            if other is not own and not own.follows(other, latest):
                for (first, last, wrote), (earlier, theirs) in self._accesses[other].items():
                    if first < stop and start < last and (writes or wrote) and not own.follows(other, earlier):
                        verb = "writes" if writes else "reads"
                        process.fault(f"missing wait: {kernel} {verb} on {own} while {other} may be in {theirs}")
                        break
        self._accesses.setdefault(own, {})[start, stop, writes] = launch, kernel
        self._latest[own] = launch

    def __del__(self, lock=LOCK):  # the module's names may be gone when Python ends
        if self.size:
            with lock:
                self._usage.held_bytes -= self.size
                for other, launch in self._latest.items():
                    if other is not self._stream and other not in self.recorded:
                        self._check_ended(other, launch)

    def _check_ended(self, other, launch):
        if not self._stream.follows(other, launch):
            process.fault(f"missing record_stream: memory of {self._stream} is freed while {other} may still use it")


def on_card(ram, unwritten=False):
    """A new allocation over a tensor's RAM, as a tensor on the card. With `unwritten`, some of it may be so."""
    own = ram.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), streams.DEVICE, own.nbytes())
    storage.allocation = Allocation(own, unwritten)
    form = {"dtype": ram.dtype, "size": ram.shape, "stride": ram.stride(), "storage_offset": ram.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(form, storage)


def allocation_of(tensor):
    return tensor.untyped_storage().allocation


def in_ram(tensor, writes, kernel, launch):
    """The same memory as a tensor that the CPU can use. It counts as an access on the current stream."""
    shape, strides, dtype = tensor.size(), tensor.stride(), tensor.dtype
    if not tensor.numel():
        return torch.empty(shape, dtype=dtype)
    allocation, offset = allocation_of(tensor), tensor.storage_offset()
    length = 1 + sum([(count - 1) * stride for count, stride in zip(shape, strides, strict=True)])
    with LOCK:
        allocation.access(offset * dtype.itemsize, (offset + length) * dtype.itemsize, writes, kernel, launch)
    return torch.empty(0, dtype=dtype).set_(allocation.ram, offset, shape, strides)


def mark_unwritten(ram):
    storage = ram.untyped_storage()
    torch.empty(0, dtype=torch.int16).set_(storage, 0, [storage.nbytes() // 2]).fill_(_WORDS[2][1])
    return ram


def may_be_unwritten(tensor):
    return tensor.numel() > 0 and (allocation := allocation_of(tensor)).filled < allocation.size


def note_written(tensor):
    """All of this tensor has been written. An allocation that is filled from its start needs no later checks."""
    allocation, start = allocation_of(tensor), tensor.storage_offset() * tensor.itemsize
    if start <= allocation.filled and (tensor.is_contiguous() or tensor.nbytes == allocation.size):
        allocation.filled = max(allocation.filled, start + tensor.nbytes)


def check_written(ram, kernel):
    if ram.itemsize in _WORDS:
        kind, word = _WORDS[ram.itemsize]
        found = bool((ram.view(kind) == word).any())
    else:  # any single byte may be a value
        found = _UNWRITTEN * 4 in ram.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    if found:
        process.fault(f"unwritten memory: {kernel} reads it")


def record_stream(tensor, stream):
    if tensor.numel():
        allocation_of(tensor).recorded.add(stream)
