"""The weights that a pool's workers map: models and VAEs, on this machine and on others, and which to keep."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import torch

from sparsp_core.planner.layout import Layout
from sparsp_core.planner.memory import NoRoomError
from sparsp_core.pool.model_requests import Problem
from sparsp_core.pool.pool import Pending, Pool
from sparsp_core.transport.regions import File, Region
from sparsp_core.weights import ram, requests
from sparsp_core.weights.remote import RemoteAddress, Upload, Uploader
from sparsp_core.weights.shared import Modules, ModuleSize, Part, PartState, SharedAddress, SharedWeights, lay_out

_KEPT = 3  # two experts, and one of them again with another LoRA
_DROP_SECONDS = 5


class Storable(Protocol):
    """What the store needs to know of a model. `patcher` is ComfyUI's MODEL, whose life decides the copy's."""

    patcher: Any
    build_config: dict[str, Any]
    dtype: torch.dtype
    dynamic: bool

    @property
    def key(self) -> str: ...

    @property
    def quick_hash(self) -> str: ...

    @property
    def sizes(self) -> list[int]: ...


class Loader(Protocol):
    """Writes one model's weights, and the LoRAs for the parts that workers are `to_merge`."""

    file: File | None
    parts: tuple[Part, ...]
    lora_parts: tuple[Part, ...]
    to_merge: list[int]

    def fill(self, shared: SharedWeights, for_workers: SharedWeights | None, check: Callable[[], None]) -> None: ...


AnyStorable = TypeVar("AnyStorable", bound=Storable)


class SharedCopy:
    """Weights in shared memory, which this machine's workers map and other machines are sent."""

    def __init__(
        self, parts: tuple[Part, ...], file: File | None = None, region: Region | None = None, quick_hash: str = ""
    ) -> None:
        self.region = region or Region(parts[-1].stop)
        self.weights = SharedWeights(SharedAddress(self.region.address, file, parts), self.region.memory)
        self.weights.clear()
        self.upload = Upload(self.weights, quick_hash)


@dataclass(eq=False, kw_only=True)
class _StoredModel:
    """A model's shared weights, of use while any of its `users` (MODELs) exists. `base` is theirs without LoRAs."""

    copy: SharedCopy
    base: "weakref.ref[Any]"
    loras: SharedCopy | None  # until they are merged
    filling: Future[None] | None = None
    layout: Layout | None = None
    loads: list[Pending[None]] = field(default_factory=list)  # the requests that handed it out in that layout
    prompt: str = ""  # the latest that used it
    users: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)

    @property
    def whole(self) -> bool:
        weights = self.copy.weights
        return all(weights.state(part) == PartState.FINAL for part in range(len(weights.parts)))


@dataclass(eq=False)
class StoredVae:
    """A decoder's shared weights. `problems` is what validating it found, by the number of workers."""

    source: object
    copy: SharedCopy
    machines: set[str] = field(default_factory=set)
    problems: dict[int, Problem | None] = field(default_factory=dict)


def in_shared_memory(modules: Modules) -> SharedCopy:
    """Returns shared weights that have these modules as their only part."""
    parts = lay_out([{path: ModuleSize.of(state) for path, state in modules.items()}])
    if (needed := parts[0].stop) > ram.free_bytes()[1]:
        raise NoRoomError(f"needs {needed / 1e9:.1f} GB of RAM for the workers' copy, which is not free")
    (copy := SharedCopy(parts)).weights.write(0, modules.items(), PartState.FINAL)
    return copy


def _size(loader: Loader) -> int:
    return loader.parts[-1].stop + (loader.lora_parts[-1].stop if loader.lora_parts else 0)


class WeightStore:
    """Holds a few models and one VAE for a pool. A run provides them inside `in_use`."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._uploaders = pool, {name: Uploader(remote) for name, remote in pool.remotes.items()}
        self._models: dict[str, _StoredModel] = {}  # least recently used first
        self._vae: StoredVae | None = None
        self._filler = ThreadPoolExecutor(1, "sparsp-weights")
        self._stopped = threading.Event()

    @contextlib.contextmanager
    def in_use(self, check: Callable[[], None]) -> Iterator[None]:
        """A context for one run. The pool's waits raise for `check` or a failed load, and open requests end with it."""

        def check_all() -> None:
            check()
            for stored in self._models.values():
                if stored.filling and stored.filling.done():
                    stored.filling.result()
            for uploader in self._uploaders.values():
                uploader.check()

        self._pool.check = check_all
        try:
            yield
        finally:
            self._pool.abort()
            self._drop_unfinished()

    def layout_of(self, model: Storable) -> Layout | None:
        return self._models[model.key].layout if model.key in self._models else None

    def parts_on_machines(self, models: Sequence[Storable]) -> dict[str, set[int]]:
        """Returns, for each other machine, the parts that are likely to be on its disk for all of these models."""
        return {
            name: set.intersection(*(uploader.holds(model.quick_hash) for model in models))
            for name, uploader in self._uploaders.items()
        }

    def sent_bytes(self) -> dict[str, int]:
        """Returns the bytes of weights that have gone to each other machine so far."""
        return {name: uploader.sent_bytes for name, uploader in self._uploaders.items()}

    def provide(
        self,
        models: Sequence[AnyStorable],
        load: Callable[[AnyStorable], Loader],
        layout: Layout,
        next_layout: Layout | None,
        mergers: Sequence[int],
        prompt: str,
        note: Callable[[str], None],
    ) -> int:
        """Starts to give workers their layers, and returns the bytes of the models that are new.

        Model calls may be sent at once, and follow the weights as they arrive. A machine that this run leaves out gets
        its layers of the `next_layout`.
        """
        by_key = {model.key: model for model in models}
        loaders = {key: load(model) for key, model in by_key.items() if key not in self._models}
        regions = self._make_room(by_key, loaders, prompt, note)
        for key, model in by_key.items():
            loader = loaders.get(key)
            stored = self._begin(model, loader, regions.get(key)) if loader else self._models.pop(key)
            self._models[key], stored.prompt = stored, prompt
            stored.users.add(model.patcher)
            if not stored.layout or (stored.layout.workers, stored.layout.cuts) != (layout.workers, layout.cuts):
                self._hand_out(model, stored, layout)
            if loader and stored.loras:
                for turn, worker in enumerate(mergers):
                    parts, loras = loader.to_merge[turn :: len(mergers)], stored.loras.weights.contents
                    self._pool.submit(
                        [worker], requests.Merge(model=key, patches=loras, parts=parts, dtype=model.dtype)
                    )
        self._upload([self._models[key].copy.upload for key in by_key], layout, next_layout)
        return sum(sum(by_key[key].sizes) for key in loaders)

    def provide_vae(
        self, source: object, build_config: dict[str, Any], states: Callable[[], Modules], machine: str
    ) -> StoredVae:
        """Has one machine's workers map a decoder. Its `states` are read only if `source` is not the stored one's."""
        if not self._vae or self._vae.source != source:
            self._vae = None
            self._pool.call(self._pool.everyone, requests.LoadDecoder({}, None))
            self._vae = StoredVae(source, in_shared_memory(states()))
        if machine not in self._vae.machines:
            if machine:
                self._uploaders[machine].send([(self._vae.copy.upload, [0])])
            address = self._address(self._vae.copy, machine)
            self._pool.call(self._pool.machines[machine], requests.LoadDecoder(build_config, address))
            self._vae.machines.add(machine)
        return self._vae

    def _address(self, copy: SharedCopy, machine: str) -> SharedAddress | RemoteAddress:
        return self._uploaders[machine].address(copy.upload) if machine else copy.weights.contents

    def _upload(self, uploads: Sequence[Upload], layout: Layout, next_layout: Layout | None) -> None:
        for name, uploader in self._uploaders.items():
            there = self._pool.machines[name]
            used = any(worker in there for worker in layout.members)
            own = layout if used or not next_layout else next_layout
            if stages := sorted({own.stage_of(worker) for worker in own.members if worker in there}):
                outside, layers = len(uploads[0].weights.parts) - 2, [n for stage in stages for n in own.layers(stage)]
                uploader.send([(upload, [outside, outside + 1, *layers]) for upload in uploads], needed=used)

    def _keep(self, keys: Collection[str]) -> None:
        self._models = {key: stored for key, stored in self._models.items() if key in keys}
        for uploader in self._uploaders.values():
            uploader.stop(lambda upload: all(upload is not stored.copy.upload for stored in self._models.values()))

    def _make_room(
        self, wanted: Mapping[str, Storable], loaders: Mapping[str, Loader], prompt: str, note: Callable[[str], None]
    ) -> dict[str, Region]:
        """Drops copies that are unlikely to be used again, and others if RAM is short. Returns the regions to reuse."""
        others, regions = [key for key in self._models if key not in wanted], {}
        doomed = [key for key in others if not self._models[key].users]
        for key, loader in loaders.items():
            # The same model with other LoRAs, unless this prompt uses both: the user is trying out strengths.
            alike = [o for o in others if self._models[o].base() is wanted[key].patcher.model]
            alike = [o for o in alike if not prompt or self._models[o].prompt != prompt]
            if alike := sorted(alike, key=lambda other: other not in doomed):
                others.remove(alike[0])
                doomed.append(alike[0])
                if 1 <= (region := self._models[alike[0]].copy.region).address.size / loader.parts[-1].stop < 1.1:
                    regions[key] = region  # its pages exist already, which is most of the time to fill one
        others = [key for key in others if key not in doomed]
        while others and len(others) + len(wanted) > _KEPT:
            doomed.append(others.pop(0))
        self._drop(doomed)
        needed = sum(map(_size, loaders.values())) - sum(loaders[key].parts[-1].stop for key in regions)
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
            self._keep(self._models.keys() - keys)
            self._pool.call(self._pool.everyone, requests.KeepOnly(list(self._models)))

    def _begin(self, model: Storable, loader: Loader, region: Region | None) -> _StoredModel:
        copy = SharedCopy(loader.parts, loader.file, region, model.quick_hash if self._uploaders else "")
        loras = SharedCopy(loader.lora_parts) if loader.lora_parts else None
        filling = self._filler.submit(loader.fill, copy.weights, loras.weights if loras else None, self._check_stopped)
        return _StoredModel(copy=copy, base=weakref.ref(model.patcher.model), loras=loras, filling=filling)

    def _hand_out(self, model: Storable, stored: _StoredModel, layout: Layout) -> None:
        here, config = stored.copy.weights.contents, model.build_config
        load = requests.LoadModel(
            model=model.key, build_config=config, dynamic=model.dynamic, contents=here, layers=None
        )
        stored.layout, stored.loads = None, []
        for stage, workers in enumerate(layout.workers):
            layers = layout.cuts[stage], layout.cuts[stage + 1]
            for name, there in self._pool.machines.items():
                if chosen := [worker for worker in workers if worker in there]:
                    own = replace(load, contents=self._address(stored.copy, name), layers=layers)
                    stored.loads.append(self._pool.submit(chosen, own))
        if left := set(self._pool.everyone) - set(layout.members):
            stored.loads.append(self._pool.submit(left, load))
        stored.layout = layout

    def _check_stopped(self) -> None:
        if self._stopped.is_set():
            raise CancelledError

    def _drop_unfinished(self) -> None:
        self._stopped.set()
        wait([stored.filling for stored in self._models.values() if stored.filling])
        self._stopped.clear()
        whole = {key: stored for key, stored in self._models.items() if stored.whole}
        if len(whole) < len(self._models):
            self._pool.tell(self._pool.everyone, requests.KeepOnly(list(whole)), _DROP_SECONDS)
        self._keep(() if self._pool.closed else whole)
        for stored in whole.values():
            stored.loras = stored.filling = None
            if not all(load.done for load in stored.loads):  # a Cancel may have withdrawn one before it was served
                stored.layout = None

    def close(self) -> None:
        self._models, self._vae = {}, None
        self._filler.shutdown(wait=False)
        for uploader in self._uploaders.values():
            uploader.close()
