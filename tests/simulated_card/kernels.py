"""Torch's CUDA kernels. Each checks its arguments as a card would, and runs the CPU's kernel on the same memory."""

import ctypes
import time
import warnings
import zlib

import torch

from tests.simulated_card import arithmetic, memory, pinning, process, streams
from tests.simulated_card.process import CARD, LOCK

_CPU = torch.device("cpu")
_LATE_BYTES = 1 << 16  # of a copy that does not block, only the first are watched
_NO_KERNELS = ("set_", "record_stream", "is_set_to", "copy_")  # they concern a tensor's storage, or are made below
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"}
_WAITING |= {"unique_consecutive", "unique_dim", "_unique", "_unique2"}
_OVERWRITING = {"fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_"}
# These only move values, so unwritten ones may pass through them.
_MOVING = {"cat", "index", "index_select", "gather", "roll", "flip", "resize_", "empty", "empty_strided"}
_MOVING |= {"index_copy", "index_copy_", "index_fill_", "_index_put_impl_", "masked_fill_", "scatter_"}
_INDEXING = {"index", "_index_put_impl_"}
_TAKING_NUMBERS = ("add", "sub", "mul", "div", "floor_divide")  # the CPU's take a number in a tensor's place too
_TorchGenerator = torch.Generator
_GENERATORS = {}  # those of the card, by the address that C++ knows them by


class _AnyGenerator(type(_TorchGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, _TorchGenerator)


class Generator(_TorchGenerator, metaclass=_AnyGenerator):
    """One seed gives other numbers on a card than on the CPU, and than on another model of card."""

    device = streams.DEVICE

    def __new__(cls, device="cpu"):
        if torch.device(device).type != "cuda":
            return _TorchGenerator(device)
        generator = _TorchGenerator.__new__(cls)
        return _GENERATORS.setdefault(generator._cdata, generator)

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ zlib.crc32(CARD.model))


def launch():
    pinning.raise_pending_error()
    process.usage.launches += 1
    return streams.current().launch()


def _mixed(text):
    """It is logged too, since the code under test may catch the error and go another way."""
    process.fault(f"mixed devices: {text}")
    return RuntimeError(f"Expected all tensors to be on the same device, but {text}")


class _Call:
    """One launch of a kernel: it turns the arguments into the CPU's, and the results back."""

    __slots__ = ("_kernel", "_launch", "_unwritten", "_written", "waits")

    def __init__(self, kernel):
        self._kernel, self._launch, self._written = kernel, launch(), []
        self._unwritten, self.waits = kernel.startswith("empty"), kernel in _WAITING

    def argument(self, value, spec):
        if isinstance(value, torch.Tensor):
            return self._tensor(value, spec)
        if isinstance(value, list | tuple):
            return [self.argument(each, spec) for each in value]
        if isinstance(value, torch.device):
            return _CPU
        if isinstance(value, _TorchGenerator) and value._cdata not in _GENERATORS:
            raise _mixed(f"{self._kernel} got a generator of the CPU")
        if spec.is_tensor and isinstance(value, int | float) and not self._kernel.startswith(_TAKING_NUMBERS):
            return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        return value

    def _tensor(self, tensor, spec):
        kernel = self._kernel
        is_index = kernel in _INDEXING and spec.name == "indices"
        if not tensor.is_cuda:
            if spec.writes or (tensor.ndim and not is_index and not (kernel == "cat" and tensor.shape == (0,))):
                raise _mixed(f"{kernel} got {spec.name} on {tensor.device}")
            return tensor
        self.waits |= is_index and tensor.dtype == torch.bool
        ram = memory.in_ram(tensor, spec.writes, kernel, self._launch)
        if spec.writes:
            self._written.append((ram, tensor))
        if memory.may_be_unwritten(tensor):
            if spec.is_out or kernel in _OVERWRITING:
                memory.note_written(tensor)
            elif kernel in _MOVING:
                self._unwritten = True
            else:
                memory.check_written(ram, kernel)
        return ram

    def result(self, value):
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.result, value))
        if not isinstance(value, torch.Tensor):
            return value
        for ram, tensor in self._written:
            if ram is value:
                if ram.shape != tensor.shape:
                    storage = memory.on_card(ram).untyped_storage()
                    with torch._C._AutoDispatchBelowADInplaceOrView():
                        tensor.set_(storage, ram.storage_offset(), ram.shape, ram.stride())
                if self._unwritten and tensor.numel():
                    memory.allocation_of(tensor).filled = 0
                return tensor
        return memory.on_card(value, self._unwritten)


class _Spec:
    def __init__(self, argument):
        self.name, self.is_out, self.is_tensor = argument.name, argument.is_out, str(argument.type) == "Tensor"
        self.writes = bool(argument.alias_info and argument.alias_info.is_write)


def _kernel(name, op):
    compute, kernel, specs = arithmetic.OPERATORS.get(name, op), name.partition(".")[0], {}

    def run(*args, **options):
        if not specs:
            specs.update({argument.name: _Spec(argument) for argument in op._schema.arguments})
        with torch._C.DisableTorchFunction():
            call = _Call(kernel)
            if kernel.endswith("_") and options.get("beta") == 0:  # what the sum is added to is not read
                memory.note_written(args[0])
            args = list(map(call.argument, args, specs.values()))
            result = call.result(compute(*args, **{key: call.argument(v, specs[key]) for key, v in options.items()}))
        if call.waits and options.get("output_size") is None:
            streams.current().synchronize()
        return result

    return run


def _head(ram):
    return ctypes.string_at(ram.data_ptr(), min(ram.nbytes, _LATE_BYTES))


def _late_upload(source):
    """What happens when the copy ends: the RAM must still hold what was read."""
    before = _head(source)
    return lambda: _head(source) == before or process.fault("missing wait: pinned RAM changed under an upload")


def _late_download(target):
    """What happens when the copy ends: the RAM gets its first values, which are NaN until then."""
    values = _head(target)
    ctypes.memset(target.data_ptr(), 0xFF, len(values))
    return lambda: ctypes.memmove(target.data_ptr(), values, len(values))


def _follow_unwritten(target, source, values):
    if source.is_cuda and memory.may_be_unwritten(source):
        if target.is_cuda and target.dtype == source.dtype and target.numel():
            memory.allocation_of(target).filled = 0
            return
        memory.check_written(values, "copy_")
    if target.is_cuda and memory.may_be_unwritten(target):
        memory.note_written(target)


def copy(target, source, non_blocking=False, into_pinned=False):
    """A copy with pinned RAM that does not block ends as late as the waits allow."""
    with torch._C.DisableTorchFunction(), torch.inference_mode():
        number, stream, source = launch(), streams.current(), torch.as_tensor(source)
        to = memory.in_ram(target, True, "copy_", number) if target.is_cuda else target
        values = memory.in_ram(source, False, "copy_", number) if source.is_cuda else source
        _follow_unwritten(target, source, values)
        if (target.is_cuda and source.is_cuda) or not target.numel():
            to.copy_(values)
            return target
        ram = source if target.is_cuda else target
        plain = ram.is_contiguous() and target.dtype == source.dtype
        if (end := pinning.pinned_end(ram)) and plain and ram.data_ptr() + ram.nbytes > end:
            raise torch.AcceleratorError("CUDA error: invalid argument (the copy runs past its pinned range)")
        if target.is_cuda:
            process.usage.default_stream_upload_bytes += ram.nbytes * (stream is streams.DEFAULT)
            if CARD.upload_rate:
                time.sleep(ram.nbytes / CARD.upload_rate)
        elif not end:
            process.usage.unpinned_download_bytes += ram.nbytes
        to.copy_(values)
        if plain and non_blocking and (end or into_pinned):
            with LOCK:
                stream.endings.append((number, _late_upload(ram) if target.is_cuda else _late_download(ram)))
        elif not (non_blocking and target.is_cuda):  # CUDA stages an upload from unpinned RAM before it returns
            stream.synchronize()
        return target


def _to_copy(x, dtype=None, layout=None, device=None, pin_memory=None, non_blocking=False, memory_format=None):
    """Torch's own would ask the driver for pinned RAM, for a download that does not block."""
    with torch._C.DisableTorchFunction():
        form = {"dtype": dtype, "device": device or x.device, "memory_format": memory_format or torch.preserve_format}
        target = torch.empty_like(x, **form)
    return target if target.is_meta else copy(target, x, non_blocking, into_pinned=target.is_cpu)


def register():
    """It gives the library, which holds the kernels for as long as it lives."""
    library, key = torch.library.Library("aten", "IMPL"), "CUDA" if torch.version.cuda else "CPU"
    names = {name[6:] for name in torch._C._dispatch_get_registrations_for_dispatch_key(key) if name[:6] == "aten::"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that each takes another's place
        for name in names | arithmetic.OPERATORS.keys():
            kernel, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, kernel), overload or "default")
            if not op.is_view and kernel not in _NO_KERNELS:
                library.impl(name, _kernel(name, op), "CUDA")
        library.impl("copy_", copy, "CUDA")
        library.impl("_to_copy", _to_copy, "CUDA")
    return library
