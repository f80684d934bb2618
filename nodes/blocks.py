from typing import Any

from comfy_api.latest import io

from sparsp_core import limits
from sparsp_core.planner.blocks import ANCHORS, MODES, NOISE_MODES, BlockSettings

from .sockets import CATEGORY, Blocks


def _size(name: str, tooltip: str) -> Any:
    return io.Int.Input(name, default=-1, min=-1, max=limits.LATENTS, tooltip=f"{tooltip} -1 suits the model.")


class SparSPBlocks(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPBlocks",
            display_name="SparSP Blocks",
            category=CATEGORY,
            description="How a long video is cut into blocks, and how they see each other (DualParal).",
            inputs=[
                io.Combo.Input(
                    "context_mode",
                    list(MODES),
                    default="auto",
                    tooltip=(
                        "blend: overlapping windows. paper: DualParal as published, for many steps. matched: "
                        "context at the same noise level. chain: one window after another."
                    ),
                ),
                _size("block_latents", "New latents in each window. A Wan latent is 4 frames."),
                _size("context_latents", "Latents that a window shares with the one before."),
                _size(
                    "lookahead_latents",
                    "Latents of the next block seen through the feature cache, in paper and matched.",
                ),
                io.Combo.Input(
                    "noise_mode",
                    list(NOISE_MODES),
                    default="coordinated",
                    tooltip=(
                        "coordinated reuses one window's noise, which keeps the look steady. independent is "
                        "KSampler's noise."
                    ),
                ),
                io.Boolean.Input(
                    "lead_in",
                    default=True,
                    tooltip=(
                        "In blend, put one discarded latent before each later window, where the model expects a "
                        "single picture."
                    ),
                ),
                io.Combo.Input(
                    "anchor",
                    list(ANCHORS),
                    default="auto",
                    tooltip=(
                        "Show every window the video's first latent, so that it keeps the subject. auto: for a "
                        "VACE reference and, except in chain, for a start image or trim_latents. Not for MiniMax H3."
                    ),
                ),
                io.Float.Input(
                    "hold_colour",
                    default=0,
                    min=0,
                    max=1,
                    step=0.05,
                    optional=True,
                    tooltip="How firmly later blocks keep the colours that the scene began with. 0 changes nothing.",
                ),
            ],
            outputs=[Blocks.Output(tooltip="For a SparSP sampler.")],
        )

    @classmethod
    def execute(cls, **widgets: Any) -> io.NodeOutput:
        return io.NodeOutput(BlockSettings(**widgets))
