"""The pools that stay warm between prompts, and how they give way to ComfyUI's own memory management."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management as memory
import torch

from sparsp_core import remembered
from sparsp_core.errors import InputError, WorkerError
from sparsp_core.host import arithmetic, bootstrap
from sparsp_core.host.engine import lease
from sparsp_core.host.engine.store import Store
from sparsp_core.host.runner.requests import Vacate
from sparsp_core.host.ui.live import running_server
from sparsp_core.host.ui.output import journal_root
from sparsp_core.network import versions
from sparsp_core.pool import devices, offers, startup
from sparsp_core.pool.devices import Device
from sparsp_core.pool.protocol import Reset
from sparsp_core.pool.settings import PoolSettings

SERVICE = "sparsp_core.host.runner.service:ComfyService"
_VACATE_SECONDS = 10


class Warm:
    def __init__(self, started: startup.Started) -> None:
        self.started, self.pool, self.store = started, started.pool, Store(started.pool)
        self.decoder: Any = None  # the VAE that the workers map
        self.settings = PoolSettings()  # those that it was last borrowed with
        self.pace = 1.0  # measured over simulated time in the latest whole run, which corrects the next estimate
        self.notes: list[str] = []  # on the other machines, as of that borrowing
        self.busy = False
        self.on_card = False  # whether the workers may hold anything on ComfyUI's device
        self.timer: threading.Timer | None = None
        own = _own_device()
        self.beside_host = [worker for worker in self.pool.near if self.pool.devices[worker].uuid == own.uuid]
        self.like_host = [worker for worker in self.pool.near if self.pool.devices[worker].model == own.model]

    def close(self) -> None:
        if self.timer:
            self.timer.cancel()
        self.pool.close()
        self.store.close()
        self.decoder = None


def _own_device() -> Device:
    """ComfyUI's, without its number, which a mask may have changed."""
    if (device := memory.get_torch_device()).type != "cuda":
        return Device()
    card = torch.cuda.get_device_properties(device)
    return Device(model=card.name, uuid=str(card.uuid))


_pools: dict[tuple[tuple[Device, ...], str], Warm] = {}
_lock = threading.RLock()  # the idle timers and the early start run on threads of their own
_starting = threading.Lock()  # held for as long as a start takes, which must not hold up ComfyUI's loads
_early_news: queue.SimpleQueue[str] = queue.SimpleQueue()  # from an early start, for the node that waits for it


def warm_pools() -> list[Warm]:
    return list(_pools.values())


def close_idle(chosen: Callable[[Warm], bool] = lambda _: True) -> bool:
    """Whether no pool is left."""
    with _lock:
        for key, warm in list(_pools.items()):
            if not warm.busy and chosen(warm):
                _pools.pop(key).close()
        return not _pools


def _give_up_on_cancel() -> None:
    if memory.processing_interrupted():  # ComfyUI's own check, which follows, still finds the flag
        raise TimeoutError


def _vacate() -> None:
    with _lock:
        for warm in _pools.values():
            if warm.on_card and not warm.busy:
                warm.on_card, warm.pool.check = False, _give_up_on_cancel
                warm.pool.tell(warm.beside_host, Vacate(), _VACATE_SECONDS)


def release() -> None:
    """End every idle pool, and take the lease off ComfyUI's list."""
    if close_idle():
        lease.give_up()


def find_devices(settings: PoolSettings) -> tuple[Device, ...]:
    """Those of this machine."""
    remembered.use_folder(journal_root().with_name("measured"))
    wanted = devices.parse(settings.devices)
    if not wanted and memory.get_torch_device().type != "cuda":
        return (Device(),)
    own = devices.own(wanted)
    return () if wanted and not own else devices.resolve(own, bootstrap.user_mask())


def own_versions() -> dict[str, str]:
    return versions.here(bootstrap.server_setup()[0])


def find_all(settings: PoolSettings) -> tuple[tuple[Device, ...], list[str]]:
    """With those that other machines offer, and notes on these machines."""
    own = find_devices(settings)
    far, notes = offers.gather(devices.parse(settings.devices), settings.without, own_versions)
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
    """ComfyUI itself looks at that only between prompts."""
    flags = server.prompt_queue.get_flags(reset=False) if (server := running_server()) else {}
    return bool(flags.get("unload_models", flags.get("free_memory")))


def _start(chosen: tuple[Device, ...], transport: str, check: Callable[[], None], say: Callable[[str], None]) -> Warm:
    """A request to unload ends the workers that are starting. Since a prompt needs some, others take their place."""
    folder, flags = bootstrap.server_setup()
    setup = {"folder": folder, "flags": flags, "arithmetic": arithmetic.of_this_card()}

    def check_both() -> None:
        check()
        if _asked_to_unload():
            raise _UnloadedError

    if not _asked_to_unload():
        with contextlib.suppress(_UnloadedError):
            return Warm(startup.start(chosen, transport, SERVICE, setup, check_both, say))
    return Warm(startup.start(chosen, transport, SERVICE, setup, check, say))


def _make_way(chosen: tuple[Device, ...]) -> None:
    """Have ComfyUI leave a device that a worker needs, with what it has cached there."""
    kept = lease.take(_vacate, close_idle)
    if _own_device().uuid in {device.uuid for device in chosen if not device.machine}:
        memory.free_memory(1e30, memory.get_torch_device(), keep_loaded=[kept])
        memory.soft_empty_cache()


def _overlaps(chosen: tuple[Device, ...]) -> Callable[[Warm], bool]:
    """A machine serves one pool at a time."""
    taken = {device.place or device for device in chosen}
    return lambda other: any((device.place or device) in taken for device in other.pool.devices)


def start_early(settings: PoolSettings, check: Callable[[], None]) -> Warm | None:
    """A pool that a later `borrow` will find, unless one is on these devices. The caller sees that it will `rest`."""
    with _starting:
        while not _early_news.empty():
            _early_news.get()
        chosen = find_all(settings)[0]
        if any(map(_overlaps(chosen), warm_pools())):
            return None
        warm = _start(chosen, settings.transport, check, _early_news.put)
        warm.settings, warm.pool.check = settings, lambda: None
        with _lock:
            _pools[chosen, settings.transport] = warm
            lease.take(_vacate, close_idle)
        return warm


def rest(warm: Warm, minutes: float) -> None:
    """End the pool after so long, unless it is borrowed before."""
    with _lock:
        if warm.pool.closed or not minutes:
            close_idle(lambda other: other is warm)
        elif not warm.busy and not warm.timer:
            warm.timer = threading.Timer(min(60 * minutes, threading.TIMEOUT_MAX), close_idle, [lambda w: w is warm])
            warm.timer.daemon = True
            warm.timer.start()


@contextlib.contextmanager
def _claimed(warm: Warm, settings: PoolSettings, check: Callable[[], None]) -> Iterator[None]:
    def check_both() -> None:
        check()
        warm.store.check()

    with _lock:
        if warm.busy:
            raise WorkerError("These devices are busy with another SparSP run. Run one sampler at a time on them.")
        if warm.timer:
            warm.timer.cancel()
        warm.busy, warm.timer, warm.pool.check = True, None, check_both
        warm.settings = settings
    try:
        yield
    finally:
        warm.pool.abort()
        warm.store.settle()
        warm.busy, warm.on_card = False, True
        lease.put_first()
        rest(warm, settings.idle_minutes)


@contextlib.contextmanager
def borrow(
    settings: PoolSettings, say: Callable[[str], None], check: Callable[[], None], *, near: bool = False
) -> Iterator[Warm]:
    """A pool for one run. However the run ends, the pool is left ready for the next one, or closed.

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
            say(_early_news.get_nowait())
    with contextlib.ExitStack() as claim:
        try:
            _make_way(chosen)
            if warm := _pools.get((chosen, settings.transport)):
                claim.enter_context(_claimed(warm, settings, check))
                say("Waking the workers")
                with contextlib.suppress(WorkerError):  # one was lost while it idled, which has closed the pool
                    warm.pool.call(warm.pool.everyone, Reset())
            if not warm or warm.pool.closed:
                claim.close()
                close_idle(_overlaps(chosen))
                chosen = find_devices(settings) if near else chosen
                say(starting)
                warm = _start(chosen, settings.transport, check, say)
                claim.enter_context(_claimed(warm, settings, check))
                with _lock:
                    _pools[chosen, settings.transport] = warm
        finally:
            _starting.release()
        warm.notes = notes
        yield warm
