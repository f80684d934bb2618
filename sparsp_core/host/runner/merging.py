"""A worker's part of merging a model's LoRAs. It runs beside the first job, which follows it layer by layer."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import torch

from sparsp_core.host.model import loras, twins, weights
from sparsp_core.host.model.merge import Merger
from sparsp_core.host.runner.build import load
from sparsp_core.transport.master import Master, State
from sparsp_core.worker.hardware import Hardware


class Merging:
    """Each part is read raw from the master copy and written back there, so no worker merges a layer twice."""

    def __init__(self, master: Master, patches: Master, blank: Any, dtype: torch.dtype, hardware: Hardware) -> None:
        self._master, self._patches, self._hardware = master, patches, hardware
        self._model, self._dtype = blank, dtype
        self.stopped = threading.Event()

    def _check(self) -> None:
        if self.stopped.is_set():
            raise CancelledError

    def _merged(self, part: int, merger: Merger) -> Iterator[tuple[str, Any]]:
        raw = self._master.read(part)
        for name, (described, at_use) in self._patches.read(part).items():
            self._check()
            module = self._model.diffusion_model.get_submodule(name)
            load(module, {k: self._hardware.upload(v) if torch.is_tensor(v) else v for k, v in raw[name].items()})
            merger.merge(name, {key: loras.rebuild(each) for key, each in described.items()}, at_use)
            yield name, weights.portable(module)
            module._parameters, module._buffers = {}, {}

    def run(self, parts: Sequence[int], fail: Callable[[Exception], None]) -> None:
        try:
            with self._hardware.aside():
                self._model, device = twins.shallow(self._model, deep=True), self._hardware.device
                merger = Merger(self._model, device, device, self._dtype)
                for part in parts:
                    self._master.await_state(part, State.RAW, self._check)
                    self._master.write(part, self._merged(part, merger), State.FINAL)
        except CancelledError:
            pass
        except Exception as error:
            fail(error)
        del self._master, self._patches, self._model  # the LoRAs' region goes with its last mapping
        self._hardware.release()
