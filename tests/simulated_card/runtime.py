"""Puts the simulated card into torch, with imitations of NVML and NCCL."""

import contextlib
import ctypes
import importlib.machinery
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

from testkit import comfyui
from tests.simulated_card import arithmetic, kernels, memory, pinning, process, streams
from tests.simulated_card.process import CARD, MACHINE

_CYCLES_PER_SECOND = 2e9
_library = None


def _guard():
    """The one compiled part, built once for each torch."""
    path, home = comfyui.cache() / f"card-guard-{torch.__version__}.so", Path(torch.__file__).parent
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial, source = path.with_suffix(f".{os.getpid()}"), Path(__file__).with_name("guard.cpp")
        options = ["-std=c++20", "-shared", "-fPIC", f"-I{home / 'include'}", f"-L{home / 'lib'}"]
        subprocess.run(["c++", *options, source, "-lc10", "-o", partial], check=True)
        partial.replace(path)
    return path


def _uuid(number):
    return uuid.UUID(int=int.from_bytes(MACHINE.cards[number].model, "big") << 8 | number)


def _properties(device=None):
    index = device if isinstance(device, int) else torch.device(device or "cuda").index or 0
    card = MACHINE.cards[number := process.visible()[index]]
    major, minor = card.facts.capability
    sizes = {"total_memory": card.total_bytes, "multi_processor_count": 128}
    return SimpleNamespace(name=card.name, major=major, minor=minor, uuid=_uuid(number), **sizes)


def _nvml():
    """A card's handle is its number. No card reaches another directly, like GeForce cards."""
    module = ModuleType("pynvml")
    vars(module).update(
        __spec__=importlib.machinery.ModuleSpec("pynvml", None),
        NVMLError=type("NVMLError", (Exception,), {}),
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: len(MACHINE.cards),
        nvmlDeviceGetHandleByIndex=lambda number: number,
        nvmlDeviceGetHandleByUUID=lambda text: uuid.UUID(text.removeprefix("GPU-")).int & 0xFF,
        nvmlDeviceGetName=lambda number: MACHINE.cards[number].name,
        nvmlDeviceGetUUID=lambda number: f"GPU-{_uuid(number)}",
        nvmlDeviceGetCudaComputeCapability=lambda number: MACHINE.cards[number].facts.capability,
        nvmlDeviceGetP2PStatus=lambda *_: 1,
        nvmlDeviceGetMemoryInfo=lambda number: SimpleNamespace(free=MACHINE.cards[number].free_bytes()),
    )
    return module


class _Nccl:
    """Gloo on the card's memory. As with NCCL, a transfer is work in the current stream."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        from sparsp_core.transport.distributed import _gloo_on

        self._gloo = torch.distributed.ProcessGroupGloo(store, rank, size, _gloo_on("127.0.0.1"))

    def send(self, tensors, peer, tag):
        return self._gloo.send([memory.in_ram(x, False, "send", kernels.launch()) for x in tensors], peer, tag)

    def recv(self, tensors, peer, tag):
        return self._gloo.recv([memory.in_ram(x, True, "recv", kernels.launch()) for x in tensors], peer, tag)


def _reset_peak(device=None):
    process.usage.peak_bytes = process.usage.held_bytes


def _sleep(cycles):
    kernels.launch()
    time.sleep(cycles / _CYCLES_PER_SECOND)


def _held(device=None):
    return process.usage.held_bytes


def _replace(**names):
    """Each function of torch.cuda stays an object of its own, as torch.compile's rules require."""
    for name, thing in names.items():
        setattr(torch.cuda, name, thing if isinstance(thing, type) else _copied(thing))


def _copied(function):
    return lambda *args, **options: function(*args, **options)


def install():
    """From now on this process has the cards of the machine that the environment names."""
    global _library
    if _library:
        return
    ctypes.CDLL(str(_guard()))
    _library = kernels.register()
    process.attach()
    os.register_at_fork(after_in_child=process.attach)
    _replace(
        **dict.fromkeys(("_lazy_init", "init", "set_device", "ipc_collect", "set_rng_state"), lambda *_: None),
        is_available=lambda: True,
        device_count=lambda: len(process.visible()),
        current_device=lambda: 0,
        device=lambda _: contextlib.nullcontext(),
        get_device_properties=_properties,
        get_arch_list=lambda: ["sm_70", "sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
        can_device_access_peer=lambda *_: False,
        get_rng_state=lambda *_: torch.get_rng_state(),
        cudart=pinning.Runtime,
        _sleep=_sleep,
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.using,
        current_stream=streams.current,
        default_stream=lambda *_: streams.DEFAULT,
        set_stream=streams.set_current,
        synchronize=streams.synchronize,
        set_sync_debug_mode=streams.set_sync_debug_mode,
        is_current_stream_capturing=lambda: False,
        empty_cache=streams.synchronize,
        get_allocator_backend=lambda: "cudaMallocAsync",
        mem_get_info=lambda *_: (CARD.free_bytes(), CARD.total_bytes),
        memory_stats=lambda *_: dict.fromkeys(("reserved_bytes.all.current", "active_bytes.all.current"), _held()),
        memory_summary=lambda *_: f"{_held()} bytes",
        memory_reserved=_held,
        memory_allocated=_held,
        max_memory_allocated=lambda *_: process.usage.peak_bytes,
        reset_peak_memory_stats=_reset_peak,
        set_per_process_memory_fraction=memory.set_fraction,
        get_per_process_memory_fraction=memory.get_fraction,
    )
    torch.Generator = kernels.Generator
    torch.Tensor.is_pinned, torch.Tensor.record_stream = pinning.is_pinned, memory.record_stream
    for kind in ("flash", "cudnn"):
        setattr(torch._C, f"_can_use_{kind}_attention", _copied(arithmetic.takes_fused_attention))
    torch.distributed.ProcessGroupNCCL, torch.distributed.is_nccl_available = _Nccl, lambda: True
    sys.modules["pynvml"] = _nvml()
