"""The pools that stay warm between prompts, and how they give way to ComfyUI's own memory management."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management as memory
import comfy.model_patcher
import torch

from sparsp_core.errors import WorkerError
from sparsp_core.host import bootstrap
from sparsp_core.host.runner.requests import Vacate
from sparsp_core.plan.layout import Layout
from sparsp_core.pool import devices, startup
from sparsp_core.pool.devices import Device
from sparsp_core.pool.protocol import Reset
from sparsp_core.pool.settings import PoolSettings

SERVICE = "sparsp_core.host.runner.service:ComfyService"


@dataclass(eq=False)
class Loaded:
    """A model that the workers hold, for as long as one of its `users` (ComfyUI's patchers) exists."""

    layout: Layout
    users: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)


@dataclass(eq=False)
class Warm:
    started: startup.Started
    models: dict[str, Loaded] = field(default_factory=dict)  # least recently used first
    decoder: "tuple[weakref.ref[Any], int] | None" = None  # a VAE's network, and the worker that holds it
    pace: float = 1.0  # measured over simulated time in the latest whole run, which corrects the next estimate
    busy: bool = False
    timer: threading.Timer | None = None

    @property
    def beside_host(self) -> list[int]:
        """The workers on the device that ComfyUI itself uses."""
        own = memory.get_torch_device()
        uuid = str(torch.cuda.get_device_properties(own).uuid) if own.type == "cuda" else ""
        return [worker for worker, device in enumerate(self.started.pool.devices) if device.uuid == uuid]


_pools: dict[tuple[tuple[Device, ...], str], Warm] = {}
_lock = threading.RLock()  # the idle timers run on threads of their own


def warm_pools() -> list[Warm]:
    return list(_pools.values())


def close_idle(chosen: Callable[[Warm], bool] = lambda _: True) -> None:
    with _lock:
        for key, warm in list(_pools.items()):
            if not warm.busy and chosen(warm):
                if warm.timer:
                    warm.timer.cancel()
                _pools.pop(key).started.pool.close()


class _Lease(memory.LoadedModel):
    """It stands for the pools in ComfyUI's list of loaded models, the only place where /free can be seen."""

    def __init__(self) -> None:
        cpu = torch.device("cpu")
        self._patcher = comfy.model_patcher.ModelPatcher(torch.nn.Module(), memory.get_torch_device(), cpu)
        super().__init__(self._patcher)
        self.model_load()

    def model_offloaded_memory(self) -> int:
        return -1  # which puts it last in the order of unloading

    def model_unload(self, memory_to_free: float | None = None, unpatch_weights: bool = True) -> bool:
        if memory_to_free is None or memory_to_free > 1e29:
            close_idle()
            return not _pools
        with _lock:
            for warm in _pools.values():
                if not warm.busy:
                    with contextlib.suppress(WorkerError):  # a pool that fails is closed, which frees its memory too
                        warm.started.pool.call(warm.beside_host, Vacate())
        return False


def release() -> None:
    """End every idle pool, and take the lease off ComfyUI's list."""
    close_idle()
    memory.current_loaded_models[:] = [m for m in memory.current_loaded_models if _pools or not isinstance(m, _Lease)]


def _clear_host_device(warm: Warm) -> None:
    leases = [entry for entry in memory.current_loaded_models if isinstance(entry, _Lease)]
    if not leases:
        memory.current_loaded_models.append(lease := _Lease())
        leases = [lease]
    if warm.beside_host:
        memory.free_memory(1e30, memory.get_torch_device(), keep_loaded=leases)
        memory.soft_empty_cache()


def find_devices(settings: PoolSettings) -> tuple[Device, ...]:
    wanted = devices.parse(settings.devices)
    if not wanted and memory.get_torch_device().type != "cuda":
        return (Device(),)
    return devices.resolve(wanted, bootstrap.user_mask())


def hidden_cards(settings: PoolSettings) -> list[str]:
    """A note, if a mask keeps cards from `auto`. After a restart from within, Windows' default looks like a user's."""
    mask, chosen = bootstrap.user_mask(), find_devices(settings)
    if mask is None or devices.parse(settings.devices) or chosen == (Device(),):
        return []
    hidden = ", ".join(card.name for card in devices.list_cards(None) if card not in chosen)
    fix = "If you set neither, close ComfyUI and start it anew, or start it with --cuda-device all."
    return [f"CUDA_VISIBLE_DEVICES or --cuda-device ({mask}) hides {hidden}. {fix}"] if hidden else []


def _alive(warm: Warm) -> bool:
    try:
        warm.started.pool.call(warm.started.pool.everyone, Reset())
    except WorkerError:
        return False
    return True


@contextlib.contextmanager
def borrow(settings: PoolSettings, say: Callable[[str], None], check: Callable[[], None]) -> Iterator[Warm]:
    """A pool for one run. However the run ends, the pool is left ready for the next one, or closed."""
    chosen = find_devices(settings)
    key = (chosen, settings.transport)
    with _lock:
        if (warm := _pools.get(key)) and warm.busy:
            raise WorkerError("These devices are busy with another SparSP run. Run one sampler at a time on them.")
        if not warm or not _alive(warm):
            close_idle(lambda other: not set(chosen).isdisjoint(other.started.pool.devices))
            say(f"Starting workers on {', '.join(device.name for device in chosen)} and testing their links")
            folder, flags = bootstrap.server_setup()
            started = startup.start(chosen, settings.transport, SERVICE, {"folder": folder, "flags": flags}, check)
            warm = _pools[key] = Warm(started)
        if warm.timer:
            warm.timer.cancel()
        warm.busy, warm.started.pool.check = True, check
    try:
        _clear_host_device(warm)
        yield warm
    finally:
        warm.started.pool.abort()
        warm.busy = False
        if warm.started.pool.closed or not settings.idle_minutes:
            close_idle(lambda other: other is warm)
        else:
            seconds = min(60 * settings.idle_minutes, threading.TIMEOUT_MAX)
            warm.timer = threading.Timer(seconds, close_idle, [lambda other: other is warm])
            warm.timer.daemon = True
            warm.timer.start()
