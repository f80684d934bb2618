"""Starts a worker that runs ComfyUI's models. ComfyUI's flags must be set before any of its modules is imported."""

from typing import Any

from sparsp_core.bootstrap import import_comfy
from sparsp_core.transport.link import Link
from sparsp_core.worker.service import Service


def start(link: Link, folder: str, flags: dict[str, Any], arithmetic: dict[str, Any]) -> Service:
    import_comfy(folder, {**flags, "cpu": link.device.type == "cpu"})
    from sparsp_core.worker.model_service import ModelService

    return ModelService(link, arithmetic)
