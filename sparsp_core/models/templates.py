"""Judges how the pack supports a workflow in the editor's format, by its nodes and the names of its model files."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from sparsp_core.models import registry
from sparsp_core.models.registry import ADAPTERS

Speed = Literal["split", "lanes", "one card", "unknown"]

# The class that ComfyUI loads a file as, by a pattern for its name in lower case. The first match counts.
_CLASSES = {
    "causal_forcing": "WAN21_CausalAR",
    "humo": "WAN21_HuMo",
    "scail_?2": "WAN21_SCAIL2",
    "scail": "WAN21_SCAIL",
    "wan.*camera": "WAN21_Camera",
    "wan.*vace": "WAN21_Vace",
    "wan.*s2v": "WAN22_S2V",
    "wan.*dancer": "WAN22_WanDancer",
    "wan_animate_2": "WAN_Animate2",
    "wan.*animate": "WAN22_Animate",
    "wan.*_5b": "WAN22",
    "wan": "WAN21",
    "ltx-?2": "LTXAV",
    "ltx": "LTXV",
    r"hunyuanvideo1\.5.*_sr": "HunyuanVideo15_SR_Distilled",
    r"hunyuanvideo1\.5|capybara": "HunyuanVideo15",
    "hunyuan_video": "HunyuanVideo",
    "minimax_h3|fasth3": "MiniMaxH3",
    "kandinsky5.*2v": "Kandinsky5",
    "seedvr2": "SeedVR2",
    "cogvideo|void_pass": "CogVideoX",
    "mochi": "GenmoMochi",
    "cosmos.*video": "CosmosVideo",
    "svd": "SVD_img2vid",
}
_LOADER = re.compile("UNETLoader|CheckpointLoader")
_CFG_WIDGET = {"KSampler": 3, "KSamplerAdvanced": 4, "SamplerCustom": 3, "CFGGuider": 0}
_SAMPLERS = {"KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced"}
_VIDEO_OUTPUTS = {"SaveVideo", "SaveWEBM", "SaveAnimatedWEBP", "VHS_VideoCombine"}
_SETS = {  # conditioning values that some families cannot cut into windows
    "BerniniConditioning": "context_latents",
    "WanPhantomSubjectToVideo": "time_dim_concat",
    "HunyuanVideo15SuperResolution": "noise_augmentation",
}
_WHOLE_ONLY = {side.node for side in registry.CONTROLNETS.values() if not side.by_windows}
_SWITCHED_OFF = (2, 4)  # muted, bypassed


@dataclass(frozen=True)
class Support:
    """How a workflow's model runs on a pool, whether its videos can be `long`, and `why` anything is limited."""

    model: str
    speed: Speed
    long: bool = False
    why: str = ""


def _nodes(workflow: dict[str, Any]) -> list[dict[str, Any]]:
    graphs = [workflow, *(workflow.get("definitions") or {}).get("subgraphs", ())]
    return [node for graph in graphs for node in graph["nodes"] if node.get("mode") not in _SWITCHED_OFF]


def _guided(nodes: list[dict[str, Any]]) -> bool:
    return any(node["widgets_values"][_CFG_WIDGET[node["type"]]] != 1 for node in nodes if node["type"] in _CFG_WIDGET)


def _for_model(name: str, nodes: list[dict[str, Any]]) -> Support:
    kinds = {node["type"] for node in nodes}
    if "SamplerARVideo" in kinds:
        return Support(name, "one card", why="its sampler keeps state inside the network")
    if name not in ADAPTERS:
        if _guided(nodes):
            return Support(name, "lanes", why="no adapter, so only its two branches of guidance run side by side")
        return Support(name, "one card", why="no adapter, and no guidance to share")
    if not (video := ADAPTERS[name].long_video(name)):
        return Support(name, "split", why="the SparSP samplers do not take this model")
    if whole := sorted(kind for kind in kinds if kind in _WHOLE_ONLY or _SETS.get(kind) in video.refused):
        return Support(name, "split", why=f"what {whole[0]} makes cannot be cut into windows")
    return Support(name, "split", long=True)


def judge(workflow: dict[str, Any]) -> Support | None:
    """Returns how the pack supports a workflow, or None if it samples no video on this machine."""
    nodes = _nodes(workflow)
    kinds = {node["type"] for node in nodes}
    if not kinds & _SAMPLERS or not kinds & _VIDEO_OUTPUTS:
        return None
    files = [str(node["widgets_values"][0]) for node in nodes if _LOADER.search(node["type"])]
    for pattern, name in _CLASSES.items():
        if any(re.search(pattern, file.lower()) for file in files):
            return _for_model(name, nodes)
    if any(re.search("Empty.*(Video|LTXV)|ToVideo$", kind) for kind in kinds):
        return Support(", ".join(files), "unknown", why="a model that this list does not know; try SparSP Model")
    return None
