"""The requests that upscale and interpolate frames on a worker."""

from typing import Any

import comfy.model_management
from torch import Tensor

from sparsp_core.models import frame_models
from sparsp_core.pool.model_requests import LoadFrameModel, ProcessFrames
from sparsp_core.pool.requests import Reset, serves
from sparsp_core.transport.link import Link
from sparsp_core.worker.service import Service


class FrameService(Service):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._frame_models: dict[str, Any] = {}

    def reset(self, request: Reset) -> None:
        super().reset(request)
        if self._frame_models:
            comfy.model_management.unload_all_models()
            self._frame_models = {}
            self.release()

    @serves(LoadFrameModel)
    def load_frame_model(self, request: LoadFrameModel) -> None:
        self._frame_models[request.operation] = model = frame_models.unpack(request.data)
        for module in model.model.children():
            module.register_forward_pre_hook(lambda *_: self.link.check())

    @serves(ProcessFrames)
    def process_frames(self, request: ProcessFrames) -> Tensor:
        model = self._frame_models[request.operation]
        return frame_models.OPERATIONS[request.operation](model, request.frames, *request.settings)
