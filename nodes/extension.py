"""What ComfyUI loads: the nodes, the routes of the player and the folders of the toy model."""

import logging
from typing import Any

import folder_paths
from comfy_api.latest import ComfyExtension

from sparsp_core import comfy_compat, toy

from .attention import SparSPAttention
from .auto import SparSPAuto
from .blocks import SparSPBlocks
from .doctor import SparSPDoctor
from .export import SparSPExport
from .keyframe import SparSPKeyframe
from .load_take import SparSPLoadTake
from .model import SparSPModel
from .pool import SparSPPool
from .prompt_timeline import SparSPPromptTimeline
from .redo import SparSPRedo
from .sampler import SparSPSampler
from .sampler_custom import SparSPSamplerCustom
from .sampler_custom_advanced import SparSPSamplerCustomAdvanced
from .shot import SparSPShot
from .toy_prompt import SparSPToyPrompt
from .vae_decode import SparSPVAEDecode
from .wan_long_video import SparSPWanLongVideo


class SparSP(ComfyExtension):
    def __init__(self) -> None:  # 0.3.75 never calls on_load
        for file in (toy.MODEL_FILE, toy.VAE_FILE):
            folder_paths.add_model_folder_path(file.parent.name, str(file.parent))
        if incompatibility := comfy_compat.incompatibility():
            logging.error(incompatibility)
        elif server := comfy_compat.running_server():
            from sparsp_core.engine.prewarm import Prewarmer
            from sparsp_core.ui import switch
            from sparsp_core.ui.job_routes import JobRoutes
            from sparsp_core.ui.routes import add_routes

            add_routes(server)
            JobRoutes(server)
            Prewarmer(server)
            switch.add_to(server)

    async def get_node_list(self) -> list[Any]:
        return [
            SparSPSampler,
            SparSPSamplerCustom,
            SparSPSamplerCustomAdvanced,
            SparSPModel,
            SparSPVAEDecode,
            SparSPPool,
            SparSPBlocks,
            SparSPAttention,
            SparSPWanLongVideo,
            SparSPPromptTimeline,
            SparSPShot,
            SparSPKeyframe,
            SparSPLoadTake,
            SparSPRedo,
            SparSPExport,
            SparSPDoctor,
            SparSPToyPrompt,
            SparSPAuto,
        ]
