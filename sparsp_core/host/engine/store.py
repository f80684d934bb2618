"""The master copies that a pool's workers map: making them, handing them out, and which to keep between runs."""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any

from sparsp_core.host.model import loras, weights
from sparsp_core.host.model.model import Model
from sparsp_core.host.model.supply import Supply
from sparsp_core.host.runner import requests as asks
from sparsp_core.network.shipper import Cargo
from sparsp_core.plan.layout import Layout
from sparsp_core.plan.memory import NoRoomError
from sparsp_core.pool import ram
from sparsp_core.pool.pool import Pending, Pool
from sparsp_core.transport.master import Contents, Master, State
from sparsp_core.transport.regions import Region

_KEPT = 3  # two experts, and one of them again with another LoRA
_DROP_SECONDS = 5


@dataclass(eq=False, kw_only=True)
class _Copy:
    """It is of use while one of its `users` (ComfyUI's patchers) exists. Its `base` is theirs without LoRAs."""

    region: Region
    master: Master
    cargo: Cargo
    base: "weakref.ref[Any]"
    patches: Region | None  # until they are merged
    filling: Future[None] | None = None
    layout: Layout | None = None
    holds: list[Pending[None]] = field(default_factory=list)  # the requests that handed it out so
    prompt: str = ""  # the latest that used it
    users: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)

    @property
    def whole(self) -> bool:
        return all(self.master.state(part) == State.FINAL for part in range(len(self.master.parts)))


def _size(supply: Supply) -> int:
    return supply.parts[-1].stop + (supply.lora_parts[-1].stop if supply.lora_parts else 0)


def sketch(model: Model) -> str:
    return f"{weights.sketch(model.patcher)} {model.dtype} {model.sizes}"


class Store:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._copies: dict[str, _Copy] = {}  # least recently used first
        self._filler = ThreadPoolExecutor(1, "sparsp-weights")
        self._stopped = threading.Event()

    def layout_of(self, model: Model) -> Layout | None:
        return self._copies[model.key].layout if model.key in self._copies else None

    def provide(
        self, models: Sequence[Model], layout: Layout, mergers: Sequence[int], prompt: str, note: Callable[[str], None]
    ) -> int:
        """Jobs may be sent at once, and follow the weights as they arrive. It gives the bytes of the new models."""
        by_key = {model.key: model for model in models}
        supplies = {key: Supply(model, bool(mergers)) for key, model in by_key.items() if key not in self._copies}
        regions = self._make_room(by_key, supplies, prompt, note)
        for key, model in by_key.items():
            supply = supplies.get(key)
            copy = self._begin(model, supply, regions.get(key)) if supply else self._copies.pop(key)
            self._copies[key], copy.prompt = copy, prompt
            copy.users.add(model.patcher)
            if not copy.layout or (copy.layout.workers, copy.layout.cuts) != (layout.workers, layout.cuts):
                self._hand_out(model, copy, layout)
            if supply and copy.patches:
                patches = Contents(copy.patches.address, None, supply.lora_parts)
                for turn, worker in enumerate(mergers):
                    parts = supply.to_merge[turn :: len(mergers)]
                    self._pool.submit([worker], asks.Merge(model=key, patches=patches, parts=parts, dtype=model.dtype))
        return sum(sum(by_key[key].sizes) for key in supplies)

    def ship(self, models: Sequence[Model], layout: Layout, next_layout: Layout | None) -> None:
        """Send other machines their layers. One that this run leaves out gets those of the `next_layout`."""
        cargoes = [self._copies[key].cargo for key in dict.fromkeys(model.key for model in models)]
        for site in self._pool.sites.values():
            used = any(worker in site.workers for worker in layout.members)
            own = layout if used or not next_layout else next_layout
            if stages := sorted({own.stage_of(worker) for worker in own.members if worker in site.workers}):
                outside, layers = len(cargoes[0].master.parts) - 2, [n for stage in stages for n in own.layers(stage)]
                site.shipper.send([(cargo, [outside, outside + 1, *layers]) for cargo in cargoes], needed=used)

    def _keep(self, keys: Collection[str]) -> None:
        self._copies = {key: copy for key, copy in self._copies.items() if key in keys}
        for site in self._pool.sites.values():
            site.shipper.stop(lambda cargo: all(cargo is not copy.cargo for copy in self._copies.values()))

    def _make_room(
        self, wanted: dict[str, Model], supplies: dict[str, Supply], prompt: str, note: Callable[[str], None]
    ) -> dict[str, Region]:
        """Drop copies that are unlikely to be used again, and others if RAM is short. Their regions serve again."""
        others, regions = [key for key in self._copies if key not in wanted], {}
        doomed = [key for key in others if not self._copies[key].users]
        for key, supply in supplies.items():
            # The same model with other LoRAs, unless this prompt uses both: the user is trying out strengths.
            alike = [o for o in others if self._copies[o].base() is wanted[key].patcher.model]
            alike = [o for o in alike if not prompt or self._copies[o].prompt != prompt]
            if alike := sorted(alike, key=lambda other: other not in doomed):
                others.remove(alike[0])
                doomed.append(alike[0])
                if 1 <= (region := self._copies[alike[0]].region).address.size / supply.parts[-1].stop < 1.1:
                    regions[key] = region  # its pages exist already, which is most of the time to fill one
        others = [key for key in others if key not in doomed]
        while others and len(others) + len(wanted) > _KEPT:
            doomed.append(others.pop(0))
        self._drop(doomed)
        needed = sum(map(_size, supplies.values())) - sum(supplies[key].parts[-1].stop for key in regions)
        while needed > ram.free_bytes()[0] and others:
            self._drop([others.pop(0)])
        in_ram, with_swap = ram.free_bytes() if needed else (0, 0)
        text = f"The workers' copy of the model needs {needed / 1e9:.1f} GB of RAM, and {in_ram / 1e9:.1f} GB is free"
        if needed > with_swap:
            raise NoRoomError(
                f"{text} ({with_swap / 1e9:.1f} GB with the swap or page file). Close other programs, use a smaller "
                "format such as fp8 or GGUF, or enlarge the page file."
            )
        if needed > in_ram:
            note(f"{text}, so the system may swap and the run be slow.")
        return regions

    def _drop(self, keys: Sequence[str]) -> None:
        if keys:
            self._keep(self._copies.keys() - keys)
            self._pool.call(self._pool.everyone, asks.KeepOnly(list(self._copies)))

    def _begin(self, model: Model, supply: Supply, region: Region | None) -> _Copy:
        region = region or Region(supply.parts[-1].stop)
        master = Master(Contents(region.address, supply.file, supply.parts), region.memory)
        master.clear()
        patches = Region(supply.lora_parts[-1].stop) if supply.lora_parts else None
        for_workers = Master(Contents(patches.address, None, supply.lora_parts), patches.memory) if patches else None
        cargo = Cargo(master, sketch(model) if self._pool.sites else "")
        copy = _Copy(region=region, master=master, cargo=cargo, base=weakref.ref(model.patcher.model), patches=patches)
        copy.filling = self._filler.submit(supply.fill, master, for_workers, self._check_stopped)
        return copy

    def _hand_out(self, model: Model, copy: _Copy, layout: Layout) -> None:
        dynamic, contents = loras.is_dynamic(model.patcher), copy.master.contents
        hold = asks.Hold(model=model.key, blueprint=model.blueprint, dynamic=dynamic, contents=contents, layers=None)
        copy.layout, copy.holds = None, []
        for stage, workers in enumerate(layout.workers):
            layers = layout.cuts[stage], layout.cuts[stage + 1]
            for name, there in self._pool.machines.items():
                own = self._pool.sites[name].shipper.mirrored(copy.cargo) if name else contents
                if chosen := [worker for worker in workers if worker in there]:
                    copy.holds.append(self._pool.submit(chosen, replace(hold, contents=own, layers=layers)))
        if left := set(self._pool.everyone) - set(layout.members):
            copy.holds.append(self._pool.submit(left, hold))
        copy.layout = layout

    def _check_stopped(self) -> None:
        if self._stopped.is_set():
            raise CancelledError

    def check(self) -> None:
        """Raise what went wrong while a copy was filled, since the workers would wait for it for ever."""
        for copy in self._copies.values():
            if copy.filling and copy.filling.done():
                copy.filling.result()
        for site in self._pool.sites.values():
            site.shipper.check()

    def settle(self) -> None:
        """After a run, whose requests are void. A copy that it left unfinished is dropped."""
        self._stopped.set()
        wait([copy.filling for copy in self._copies.values() if copy.filling])
        self._stopped.clear()
        whole = {key: copy for key, copy in self._copies.items() if copy.whole}
        if len(whole) < len(self._copies):
            self._pool.tell(self._pool.everyone, asks.KeepOnly(list(whole)), _DROP_SECONDS)
        self._keep(() if self._pool.closed else whole)
        for copy in whole.values():
            copy.patches = copy.filling = None
            if not all(hold.done for hold in copy.holds):  # a Cancel may have withdrawn one before it was served
                copy.layout = None

    def close(self) -> None:
        self._copies = {}
        self._filler.shutdown(wait=False)
