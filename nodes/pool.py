from typing import Any

from comfy_api.latest import io

from sparsp_core import limits
from sparsp_core.pool.settings import EXCHANGES, TRANSPORTS, PoolSettings

from .sockets import CATEGORY, Pool


class SparSPPool(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPPool",
            display_name="SparSP Pool",
            category=CATEGORY,
            description="Chooses the devices and how they share the work. It never changes the video.",
            inputs=[
                io.String.Input(
                    "devices",
                    default="auto",
                    tooltip="auto, or one worker for each entry: 0,1,3 (as nvidia-smi numbers them) or cpu,cpu.",
                ),
                io.Int.Input(
                    "stages",
                    default=0,
                    min=0,
                    max=limits.WORKERS,
                    tooltip="Groups that each hold some of the layers. 0 lets the planner choose.",
                ),
                io.Combo.Input(
                    "exchange",
                    list(EXCHANGES),
                    default="auto",
                    tooltip="How a stage's workers share attention. auto takes the faster.",
                ),
                io.Combo.Input(
                    "transport",
                    list(TRANSPORTS),
                    default="auto",
                    tooltip="shared works everywhere. distributed uses NCCL.",
                ),
                io.Float.Input(
                    "idle_minutes",
                    default=10,
                    min=0,
                    max=10080,
                    step=1,
                    tooltip="How long idle workers keep their weights. 0 ends them after each run.",
                ),
                io.Boolean.Input(
                    "trace",
                    default=False,
                    optional=True,
                    tooltip="Write each worker's timeline to output/sparsp_traces, for Perfetto.",
                ),
            ],
            outputs=[Pool.Output(tooltip="For a SparSP sampler or SparSP Model.")],
        )

    @classmethod
    def execute(cls, **widgets: Any) -> io.NodeOutput:
        return io.NodeOutput(PoolSettings(**widgets))
