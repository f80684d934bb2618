"""A worker's part of merging a model's LoRAs. It runs beside the first model call, which follows it layer by layer."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import torch

from sparsp_core.models.loading import loras, shallow_copy, state
from sparsp_core.models.loading.loras import Merger
from sparsp_core.weights.hardware import Hardware
from sparsp_core.weights.shared import PartState, SharedWeights
from sparsp_core.worker.build import load


class Merging:
    """Merges LoRAs into parts of the shared weights, in place, so that no worker merges a layer twice."""

    def __init__(
        self, weights: SharedWeights, patches: SharedWeights, blank: Any, dtype: torch.dtype, hardware: Hardware
    ) -> None:
        self._weights, self._patches, self._hardware = weights, patches, hardware
        self._model, self._dtype = blank, dtype
        self.stopped = threading.Event()

    def _check(self) -> None:
        if self.stopped.is_set():
            raise CancelledError

    def _merged(self, part: int, merger: Merger) -> Iterator[tuple[str, Any]]:
        raw = self._weights.read(part)
        for name, (described, at_use) in self._patches.read(part).items():
            self._check()
            module = self._model.diffusion_model.get_submodule(name)
            load(module, {k: self._hardware.upload(v) if torch.is_tensor(v) else v for k, v in raw[name].items()})
            merger.merge(name, {key: loras.rebuild(each) for key, each in described.items()}, at_use)
            yield name, state.portable(module)
            module._parameters, module._buffers = {}, {}

    def run(self, parts: Sequence[int], fail: Callable[[Exception], None]) -> None:
        try:
            with self._hardware.aside():
                self._model, device = shallow_copy.shallow(self._model, deep=True), self._hardware.device
                merger = Merger(self._model, device, device, self._dtype)
                for part in parts:
                    self._weights.await_state(part, PartState.RAW, self._check)
                    self._weights.write(part, self._merged(part, merger), PartState.FINAL)
        except CancelledError:
            pass
        except Exception as error:
            fail(error)
        del self._weights, self._patches, self._model  # the LoRAs' region goes with its last mapping
        self._hardware.release()
