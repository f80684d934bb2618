from typing import Any

from comfy_api.latest import io

from sparsp_core.blocks import timeline

from .sockets import CATEGORY


class SparSPPromptTimeline(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPPromptTimeline",
            display_name="SparSP Prompt Timeline",
            category=CATEGORY,
            description="Changes the prompt along a video that a SparSP sampler makes. Chain one for each change.",
            inputs=[
                io.Conditioning.Input("conditioning", tooltip="The prompt that takes over."),
                io.Float.Input(
                    "start_seconds",
                    default=0,
                    min=0,
                    max=100000,
                    step=0.5,
                    round=0.01,
                    tooltip="When it starts to take over.",
                ),
                io.Float.Input(
                    "fade_seconds",
                    default=1,
                    min=0,
                    max=100000,
                    step=0.25,
                    round=0.01,
                    tooltip="How long the cross-fade lasts.",
                ),
                io.Conditioning.Input("previous", optional=True, tooltip="The first prompt, or the timeline so far."),
            ],
            outputs=[io.Conditioning.Output(tooltip="For a SparSP sampler, or the next entry's previous.")],
        )

    @classmethod
    def execute(
        cls, conditioning: Any, start_seconds: float, fade_seconds: float, previous: Any = None
    ) -> io.NodeOutput:
        return io.NodeOutput(timeline.extend(previous, conditioning, start_seconds, fade_seconds))
