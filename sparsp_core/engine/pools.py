"""The pools that stay warm between prompts, and how they give way to ComfyUI's own memory management."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import comfy.model_management as memory

from sparsp_core import bootstrap, disk_cache
from sparsp_core.comfy_compat import running_server
from sparsp_core.engine import lease
from sparsp_core.engine.handle import PoolHandle, own_device
from sparsp_core.errors import InputError, WorkerError
from sparsp_core.models.loading import arithmetic
from sparsp_core.pool import devices, startup
from sparsp_core.pool.devices import Device
from sparsp_core.pool.requests import Reset
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.remote import versions
from sparsp_core.ui.output import journal_root
from sparsp_core.weights.requests import Offload

_SERVICE = "sparsp_core.worker.comfy_service:start"
_OFFLOAD_SECONDS = 10
_SEEN = "seen"  # in place of a request to unload: ComfyUI takes it for true, and the next request replaces it


@dataclass(eq=False)
class WarmPool:
    """A pool that is kept between prompts, with the `settings` that it was last borrowed with."""

    handle: PoolHandle
    settings: PoolSettings
    busy: bool = False
    on_card: bool = False  # whether the workers may hold anything on ComfyUI's device
    timer: threading.Timer | None = None


_pools: dict[tuple[tuple[Device, ...], str], WarmPool] = {}
_lock = threading.RLock()  # the idle timers and the early start run on threads of their own
_starting = threading.Lock()  # held for as long as a start takes, which must not hold up ComfyUI's loads
_prewarm_messages: queue.SimpleQueue[str] = queue.SimpleQueue()  # from an early start, for the node that waits for it


def warm_pools() -> list[PoolHandle]:
    return [warm.handle for warm in list(_pools.values())]


def latest_settings() -> PoolSettings:
    """The settings of the pool that was started last, or else the defaults."""
    return next((warm.settings for warm in reversed(list(_pools.values()))), PoolSettings())


def close_idle(chosen: Callable[[PoolHandle], bool] = lambda _: True) -> bool:
    """End the `chosen` pools that no run is using. Returns whether no pool is left."""
    with _lock:
        for key, warm in list(_pools.items()):
            if not warm.busy and chosen(warm.handle):
                if warm.timer:
                    warm.timer.cancel()
                _pools.pop(key).handle.close()
        return not _pools


def _give_up_on_cancel() -> None:
    if memory.processing_interrupted():  # ComfyUI's own check, which follows, still finds the flag
        raise TimeoutError


def _offload() -> None:
    with _lock:
        for warm in _pools.values():
            if warm.on_card and not warm.busy:
                warm.on_card, warm.handle.pool.check = False, _give_up_on_cancel
                warm.handle.pool.tell(warm.handle.beside_host, Offload(), _OFFLOAD_SECONDS)


def release() -> None:
    """End every idle pool, and take the lease off ComfyUI's list."""
    if close_idle():
        lease.give_up()


def find_devices(settings: PoolSettings) -> tuple[Device, ...]:
    """Returns the devices of this machine that the settings choose."""
    disk_cache.use_folder(journal_root().with_name("measured"))
    wanted = devices.parse(settings.devices)
    if not wanted and memory.get_torch_device().type != "cuda":
        return (Device(),)
    own = devices.own(wanted)
    return () if wanted and not own else devices.resolve(own, bootstrap.user_mask())


def own_versions() -> dict[str, str]:
    return versions.here(bootstrap.server_setup()[0])


def find_all(settings: PoolSettings) -> tuple[tuple[Device, ...], list[str]]:
    """Returns the chosen devices of this machine and of others, and notes on those machines."""
    own = find_devices(settings)
    far, notes = devices.gather(devices.parse(settings.devices), settings.without, own_versions)
    if not own and not far:
        raise InputError(f"devices is {settings.devices!r}, and none of them is left. Set it to auto, and run again.")
    return (*own, *far), notes


def hidden_cards(settings: PoolSettings) -> list[str]:
    """Notes on the cards that a mask keeps from `auto`, and on those that this PyTorch cannot run."""
    if devices.parse(settings.devices) or memory.get_torch_device().type != "cuda":
        return []
    return devices.left_out(bootstrap.user_mask())


class _UnloadedError(Exception):
    """ComfyUI was asked to unload its models while workers were starting."""


def _asked_to_unload() -> bool:
    """Whether ComfyUI has been asked to unload its models since the last call. It looks only between prompts."""
    if not (server := running_server()):
        return False
    flags = server.prompt_queue.get_flags(reset=False)
    if new := flags.get("unload_models", flags.get("free_memory")) not in (None, False, _SEEN):
        server.prompt_queue.set_flag("unload_models", _SEEN)
    return new


def _start(
    chosen: tuple[Device, ...], transport: str, check: Callable[[], None], say: Callable[[str], None]
) -> PoolHandle:
    """Starts a pool. A request to unload ends the starting workers, and others take their place for the prompt."""
    folder, flags = bootstrap.server_setup()
    setup = {"folder": folder, "flags": flags, "arithmetic": arithmetic.of_this_card()}

    def check_both() -> None:
        check()
        if _asked_to_unload():
            raise _UnloadedError

    _asked_to_unload()  # one from before this start is not about these workers
    with contextlib.suppress(_UnloadedError):
        return PoolHandle(startup.start(chosen, transport, _SERVICE, setup, check_both, say))
    return PoolHandle(startup.start(chosen, transport, _SERVICE, setup, check, say))


def _make_way(chosen: tuple[Device, ...]) -> None:
    """Have ComfyUI leave a device that a worker needs, with what it has cached there."""
    kept = lease.take(_offload, close_idle)
    if own_device().uuid in {device.uuid for device in chosen if not device.machine}:
        memory.free_memory(1e30, memory.get_torch_device(), keep_loaded=[kept])
        memory.soft_empty_cache()


def _overlaps(chosen: tuple[Device, ...]) -> Callable[[PoolHandle], bool]:
    """Returns a test for pools that share a device or another machine with these. A machine serves one at a time."""
    taken = {device.place or device for device in chosen}
    return lambda other: any((device.place or device) in taken for device in other.pool.devices)


def prewarm(settings: PoolSettings, check: Callable[[], None]) -> WarmPool | None:
    """Start a pool for a later `borrow`, unless one is on these devices. The caller must `close_when_idle`."""
    with _starting:
        while not _prewarm_messages.empty():
            _prewarm_messages.get()
        chosen = find_all(settings)[0]
        if any(map(_overlaps(chosen), warm_pools())):
            return None
        warm = WarmPool(_start(chosen, settings.transport, check, _prewarm_messages.put), settings)
        warm.handle.pool.check = lambda: None
        with _lock:
            _pools[chosen, settings.transport] = warm
            lease.take(_offload, close_idle)
        return warm


def close_when_idle(warm: WarmPool) -> None:
    """End the pool after its idle minutes, unless it is borrowed before."""
    minutes, end = warm.settings.idle_minutes, functools.partial(close_idle, lambda other: other is warm.handle)
    with _lock:
        if warm.handle.pool.closed or not minutes:
            end()
        elif not warm.busy and not warm.timer:
            warm.timer = threading.Timer(min(60 * minutes, threading.TIMEOUT_MAX), end)
            warm.timer.daemon = True
            warm.timer.start()


@contextlib.contextmanager
def _claimed(warm: WarmPool, settings: PoolSettings, check: Callable[[], None]) -> Iterator[None]:
    with _lock:
        if warm.busy:
            raise WorkerError("These devices are busy with another SparSP run. Run one sampler at a time on them.")
        if warm.timer:
            warm.timer.cancel()
        warm.busy, warm.timer, warm.settings = True, None, settings
    try:
        with warm.handle.store.in_use(check):
            yield
    finally:
        warm.busy, warm.on_card = False, True
        lease.put_first()
        close_when_idle(warm)


@contextlib.contextmanager
def borrow(
    settings: PoolSettings, say: Callable[[str], None], check: Callable[[], None], *, near: bool = False
) -> Iterator[PoolHandle]:
    """Lends a pool for one run. However the run ends, the pool is left ready for the next one, or closed.

    A run that uses only the `near` workers asks no other machine, but leaves a pool that has some as it is.
    """
    chosen, notes = (find_devices(settings), []) if near else find_all(settings)
    for warm_devices, transport in list(_pools) if near else ():
        if transport == settings.transport and tuple(d for d in warm_devices if not d.machine) == chosen:
            chosen = warm_devices
    starting = f"Starting workers on {', '.join(device.name for device in chosen)} and testing their links"
    if _starting.locked():
        say(starting)
    while not _starting.acquire(timeout=0.1):
        check()
        with contextlib.suppress(queue.Empty):
            say(_prewarm_messages.get_nowait())
    with contextlib.ExitStack() as claim:
        try:
            _make_way(chosen)
            if warm := _pools.get((chosen, settings.transport)):
                claim.enter_context(_claimed(warm, settings, check))
                say("Waking the workers")
                with contextlib.suppress(WorkerError):  # one was lost while it idled, which has closed the pool
                    warm.handle.pool.call(warm.handle.pool.everyone, Reset())
            if not warm or warm.handle.pool.closed:
                claim.close()
                close_idle(_overlaps(chosen))
                chosen = find_devices(settings) if near else chosen
                say(starting)
                warm = WarmPool(_start(chosen, settings.transport, check, say), settings)
                claim.enter_context(_claimed(warm, settings, check))
                with _lock:
                    _pools[chosen, settings.transport] = warm
        finally:
            _starting.release()
        warm.handle.notes = notes
        yield warm.handle
