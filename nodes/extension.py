"""What ComfyUI loads: the nodes, the routes of the player and the folders of the toy model."""

import logging
import sys
from typing import Any

import folder_paths
from comfy_api.latest import ComfyExtension

from sparsp_core import comfy_compat, toy

from .attention import SparSPAttention
from .blocks import SparSPBlocks
from .doctor import SparSPDoctor
from .model import SparSPModel
from .pool import SparSPPool
from .prompt_timeline import SparSPPromptTimeline
from .sampler import SparSPSampler
from .sampler_custom import SparSPSamplerCustom
from .toy_prompt import SparSPToyPrompt
from .vae_decode import SparSPVAEDecode
from .wan_long_video import SparSPWanLongVideo


class SparSP(ComfyExtension):
    def __init__(self) -> None:  # 0.3.75 never calls on_load
        for file in (toy.MODEL_FILE, toy.VAE_FILE):
            folder_paths.add_model_folder_path(file.parent.name, str(file.parent))
        if incompatibility := comfy_compat.incompatibility():
            logging.error(incompatibility)
        elif server := getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None):
            from sparsp_core.engine.prewarm import Prewarmer
            from sparsp_core.ui.job_routes import JobRoutes
            from sparsp_core.ui.routes import add_routes

            add_routes(server)
            JobRoutes(server)
            Prewarmer(server)

    async def get_node_list(self) -> list[Any]:
        return [
            SparSPSampler,
            SparSPSamplerCustom,
            SparSPModel,
            SparSPVAEDecode,
            SparSPPool,
            SparSPBlocks,
            SparSPAttention,
            SparSPWanLongVideo,
            SparSPPromptTimeline,
            SparSPDoctor,
            SparSPToyPrompt,
        ]
